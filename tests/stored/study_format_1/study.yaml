seeds: 2
tune:
  learning_rates:
  - 0.03
  - 0.1
base:
  model.name: residual
  data.dataset: digits
  model.width: 2
  model.depth: 1
  train.steps: 4
  train.optimizer: adamw
  train.evaluate_every: 2
  train.log_every: 2
arms:
  gelu: {}
  relu:
    model.activation: relu
    train.learning_rate: 0.1
