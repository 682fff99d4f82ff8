# The learning rate that was best on the validation split of Tiny Shakespeare.
train:
  learning_rate: 5.0e-3
