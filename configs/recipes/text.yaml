# The recipe of every model on text. It has nanoGPT's token count for a CPU.
train:
  batch_size: 12
  steps: 2000
  label_smoothing: 0.0
data:
  evaluation_bytes: 250000
