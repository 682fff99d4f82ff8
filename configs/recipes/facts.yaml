# The stem and the head stay random, so that only the block can store anything.
model: {width: 16}
train: {only: [feedforward], epochs: 400, batch_size: 256, learning_rate: 0.1, weight_decay: 0,
  label_smoothing: 0}
