# FFN(LN(x)): `residual` without the skip, and nothing else changed.
model:
  width: 128
  depth: 2
  skip: false
