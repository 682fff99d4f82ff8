question: How should the load be balanced over eight experts?
model: llama
base:
  data: {dataset: tiny_shakespeare, tokens: "bpe:1024"}
  model: {width: 64, depth: 2, context: 32, block: moe}
  train: {steps: 1000, batch_size: 24}
arms:
  not at all: {model.block_args: {balance: none}}
  by a loss: {model.block_args: {balance: loss}}
  by a bias: {model.block_args: {balance: bias}}
  by a bias on sigmoid scores: {model.block_args: {balance: bias, score: sigmoid}}
