# Fitting a block that `edit` swaps in. A batch is so many tokens, or examples that have none.
train:
  optimizer: adamw
  learning_rate: 3.0e-3
  weight_decay: 0.0
  batch_size: 512
  steps: 500
  precision: float32
