question: Does a gate beat GELU? Gated blocks have two thirds of the hidden width, and equal parameters.
model: residual
base: {model.width: 64, model.depth: 4, train.epochs: 12}
grid:
  model.block: [ffn, glu, reglu, geglu, swiglu, bilinear]
