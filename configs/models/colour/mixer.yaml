# What changes in the Mixer on CIFAR-sized colour images: 64 patches of 8×8, at a stride of 4.
model:
  patch_overlap: 2
  width: 96
  depth: 4
data:
  shift: 2
train:
  epochs: 30
  learning_rate: 5.0e-3
  weight_decay: 0.1
