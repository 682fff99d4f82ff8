# Fine-tuning a pretrained language model. The recipe for a new model would erase what it knows.
train:
  optimizer: adamw
  learning_rate: 1.0e-4
  weight_decay: 0.0
  batch_size: 8
  steps: 200
  evaluate_every: 50
probes:
  count: 1
