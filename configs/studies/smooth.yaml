question: How fast does a block's error on a smooth curve fall as it gets more hidden units?
task: smooth
metric: rmse
seeds: 8
tune: false # The seed matters far more than the learning rate.
contrasts: {within: model.block_args.hidden}
base: {data.dataset: "task:smooth", probes.enabled: false}
arms:
  relu: {model.block_args.activation: relu}
  reglu: {model.block: reglu}
  linear: {model.block_args.activation: none}
grid:
  model.block_args.hidden: [2, 4, 8, 16]
