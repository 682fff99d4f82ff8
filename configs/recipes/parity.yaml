# One pass, so that every example is new, at one learning rate, so that every step is alike.
model: {width: 32}
train: {steps: 400, evaluate_every: 8, learning_rate: 0.04, schedule: constant, warmup: 0}
