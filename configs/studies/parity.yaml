question: How many examples does a block need to find the 3 bits among 40 that matter?
task: parity
metric: accuracy
seeds: 4
contrasts: {within: train.learning_rate}
base: {data.dataset: "task:parity", model.block_args.hidden: 128, probes.enabled: false}
arms:
  gelu: {}
  swiglu: {model.block: swiglu}
  linear: {model.block_args.activation: none}
grid:
  train.learning_rate: [0.02, 0.04, 0.08]
