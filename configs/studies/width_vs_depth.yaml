question: Is one budget better spent on width or on depth?
model: residual
budget: params:400k
base: {train.epochs: 4}
grid:
  model.depth: [1, 2, 4, 8, 16]
