# A larger Mixer, trained for longer with augmentation. Where left and right differ, as in digits
# and letters, add --set data.flip=false.
model:
  stem: patches
  patch_count: 49
  patch_overlap: 2
  positions: true
  width: 64
  depth: 3
  token_mixing: mlp
  token_hidden: 64
  zero_branch: true
  zero_head: true
data:
  shift: 1
  flip: true
  erase: 0.25
train:
  epochs: 70
  learning_rate: 4.0e-3
  weight_decay: 0.1
