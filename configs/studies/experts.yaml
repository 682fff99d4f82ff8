question: Do more experts beat the dense block, at an equal number of active parameters?
model: llama
budget: active:first
base:
  data: {dataset: tiny_shakespeare, tokens: "bpe:1024"}
  model: {width: 64, depth: 2, context: 32}
  train: {steps: 1000, batch_size: 24}
arms:
  dense: {}
  4 experts: {model.block: moe, model.block_args: {experts: 4}}
  8 experts: {model.block: moe, model.block_args: {experts: 8}}
  16 experts: {model.block: moe, model.block_args: {experts: 16}}
  4 + 1 shared: {model.block: moe, model.block_args: {experts: 4, shared: 1}}
  8 + 1 shared: {model.block: moe, model.block_args: {experts: 8, shared: 1}}
  16 + 1 shared: {model.block: moe, model.block_args: {experts: 16, shared: 1}}
