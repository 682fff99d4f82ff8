question: Do deep stacks need the skip?
contrasts: {within: model.depth}
base: {model.width: 32, train.optimizer: adamw, train.epochs: 3.5}
grid:
  model: [plain, residual]
  model.depth: [2, 4, 8, 16, 32, 64]
