question: How wide should the hidden layer be, at equal parameters?
model: residual
budget: params:200k
base: {model.depth: 4, train.epochs: 11}
grid:
  model.expansion: [4, 0.25, 0.5, 1, 2, 8] # The first is the baseline.
