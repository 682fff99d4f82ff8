question: What does each stack lose when the pixels are put in a fixed random order?
contrasts: {within: model}
base: {train.epochs: 3}
grid:
  model: [plain, residual, mixer]
  data.permute_pixels: [false, true]
