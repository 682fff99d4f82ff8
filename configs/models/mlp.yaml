# The classic multilayer perceptron: 784-256-128-10 on Fashion-MNIST.
model:
  block: dense
  hidden: [256, 128]
  activation: relu
