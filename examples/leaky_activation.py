"""An activation with a learned slope: --plugin=THIS_FILE --set model.activation=leaky"""

import keras

import ffn_lab.layers


@ffn_lab.layers.register_activation("leaky")
class Leaky(keras.layers.Layer):
    def build(self, input_shape):
        self.slope = self.add_weight((), keras.initializers.Constant(0.25))

    def call(self, x):
        ffn_lab.layers.log_value("share below zero", x < 0)
        return keras.ops.where(x > 0, x, self.slope * x)
