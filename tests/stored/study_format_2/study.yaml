seeds: auto
max_seeds: 2
tune:
  learning_rates:
  - 0.01
base:
  model.name: residual
  data.dataset: digits
  model.width: 8
  model.depth: 1
  train.batch_size: 32
  train.steps: 20
arms:
  gelu: {}
  swiglu:
    model.block: swiglu
