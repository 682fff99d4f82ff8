question: How many bits does a block store in each of its parameters?
task: facts
metric: loss
seeds: 3
contrasts: {within: data.train_examples}
tune: {learning_rates: [0.05, 0.1, 0.2]}
base: {data.dataset: "task:facts", probes.enabled: false}
arms:
  gelu: {}
  swiglu: {model.block: swiglu}
  linear: {model.block_args.activation: none, train.learning_rate: 0.03}
grid:
  data.train_examples: [300, 500, 800] # For each 1,000 parameters of the block.
