question: Which feedforward block makes the best small language model, at equal parameters?
model: transformer
budget: params:first
base:
  data.dataset: tiny_shakespeare
  model: {width: 48, depth: 2, context: 16}
  # As many tokens a step as the preset has, in shorter windows. With 64 tokens of context, scores
  # vary far more from seed to seed, which hides the differences between blocks.
  train: {steps: 1000, batch_size: 48}
# For several widths, with the loss drawn against FLOPs: --repeat model.width=32,48,64
arms:
  ReLU: {model.activation: relu}
  GELU: {model.activation: gelu}
  squared ReLU: {model.activation: relu2}
  GEGLU: {model.block: geglu}
  SwiGLU: {model.block: swiglu}
  none: {model.block: none}
