# A language model with rotary positions, RMS norm, SwiGLU and no biases, at nanoGPT's size for a CPU.
model:
  stem: tokens
  width: 128
  depth: 4
  token_mixing: attention
  heads: 4
  positions: rotary
  rotary_base: 100  # It suits a short context. Llama 2 has 10,000 for 4,096 tokens.
  norm: rms
  bias: false
  block: swiglu
  zero_head: true
