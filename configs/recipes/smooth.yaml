# The last digits of a fit need much momentum, a long decay and exact arithmetic.
model: {width: 16}
train: {optimizer: adamw, adam_beta1: 0.98, adam_beta2: 0.98, learning_rate: 0.01, weight_decay: 0,
  steps: 6000, batch_size: 256, schedule: cosine, precision: float32, log_every: 300}
runtime: {tf32: false}
