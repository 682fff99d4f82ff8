# Mixer-L/16 of Tolstikhin et al. 2021, for 224×224 images.
model:
  stem: patches
  patch: 16
  width: 1024
  depth: 24
  token_mixing: mlp
  token_hidden: 512
  activation: gelu_tanh
  init: lecun
  zero_head: true
data:
  image_size: 224
train:
  optimizer: adamw
  learning_rate: 1.0e-3
