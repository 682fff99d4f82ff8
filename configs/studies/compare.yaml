question: Which stack is best for its parameters?
budget: params
contrasts: all
base: {train.epochs: 5, train.min_steps: 250}
arms:
  plain: {model: plain}
  residual: {model: residual}
  mixer: {model: mixer}
