# llama under µP, with the changes of modded-nanogpt and nanochat. Its seeds differ far less.
model:
  stem: tokens
  width: 128
  depth: 4
  token_mixing: attention
  heads: 4
  positions: rotary
  rotary_base: 100
  norm: rms
  bias: false
  block: swiglu
  zero_head: true
  parametrization: mup
  embedding_deviation: 1
  embedding_norm: true
  embedding_shortcut: true
  qk_norm: true
  value_residual: true
  zero_branch: true
  logit_cap: 15
train:
  learning_rate: 0.016
  embedding_rate: 15
  head_rate: 2
  adam_beta1: 0.8
  adam_beta2: 0.95
  adam_epsilon: 1.0e-10
  warmup: 0.01
  schedule: wsd
  cooldown: 0.7
