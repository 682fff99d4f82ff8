# A small MLP-Mixer. On 28×28 images its patches are 11×11, at a stride of 7.
model:
  stem: patches
  patch_overlap: 2
  width: 64
  depth: 4
  token_mixing: mlp
  token_hidden: 64
  zero_head: true
train:
  learning_rate: 5.0e-3
  weight_decay: 0.3
