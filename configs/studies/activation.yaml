question: Does the activation matter?
model: residual
base: {model.width: 64, model.depth: 4, train.epochs: 9}
grid:
  model.activation: [gelu, gelu_tanh, relu, relu2, silu, tanh, sigmoid, none]
