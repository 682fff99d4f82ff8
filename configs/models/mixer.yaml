# A small MLP-Mixer. On 28×28 images it has 49 patches of 6×6, at a stride of 4.
model:
  stem: patches
  patch_count: 49
  patch_overlap: 1
  positions: true
  width: 48
  depth: 2
  token_mixing: mlp
  token_hidden: 64
  zero_head: true
train:
  epochs: 12
  learning_rate: 7.0e-3
  weight_decay: 0.3
