question: Why do 32 plain blocks fail where 32 residual ones train, at one learning rate?
seeds: 3
base:
  model: {width: 32, depth: 32}
  train: {optimizer: adamw, learning_rate: 0.003, epochs: 1}
arms:
  plain: {model: plain}
  residual: {model: residual}
