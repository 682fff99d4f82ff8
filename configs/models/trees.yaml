# scikit-learn's gradient-boosted trees, for tables and vectors.
model:
  block: trees
train:
  learning_rate: 0.1
