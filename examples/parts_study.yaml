# python run.py ablate examples/parts_study.yaml --dataset=FILE.txt \
#     --plugin=examples/leaky_activation.py --plugin=examples/tanh_norm.py
question: Do a learned slope and Dynamic Tanh help a small Llama?
model: llama
base:
  model: {width: 48, depth: 2, context: 32, block: ffn}
  train: {steps: 500, batch_size: 24}
arms:
  standard: {}
  leaky: {model.activation: leaky}
  dyt: {model.norm: dyt}
