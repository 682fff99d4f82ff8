# What changes in the transformer on text: nanoGPT's size for a CPU.
model:
  patch_overlap: 0
  width: 128
train:
  learning_rate: 5.0e-3
