# Attention, then the feedforward block. On images, a small ViT; for text, see text/.
model:
  stem: patches
  patch_overlap: 2
  positions: true
  width: 64
  depth: 4
  token_mixing: attention
  heads: 4
  zero_head: true
