# x + FFN(LN(x)): the transformer's feedforward block, on the flattened input.
model:
  width: 128
  depth: 2
  skip: true
