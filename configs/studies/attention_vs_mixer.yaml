question: On images, does attention mix tokens better than an MLP does?
budget: params
base: {train.epochs: 6}
arms:
  mixer: {model: mixer}
  transformer: {model: transformer}
