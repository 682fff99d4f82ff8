question: Is StarReLU better than GELU?
model: residual
base: {model.width: 64, train.epochs: 3}
arms:
  gelu: {}
  star: {model.block: star}
