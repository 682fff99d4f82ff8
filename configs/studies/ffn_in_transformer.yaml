question: Which feedforward block makes the best small language model, at equal parameters?
model: transformer
budget: params:first
base: {data.dataset: tiny_shakespeare, model.width: 48, model.depth: 2, train.steps: 1000}
tune: {learning_rates: [0.003, 0.01, 0.03]}
# For several widths, with the loss drawn against FLOPs: --repeat model.width=32,48,64
arms:
  ReLU: {model.activation: relu}
  GELU: {model.activation: gelu}
  squared ReLU: {model.activation: relu2}
  GEGLU: {model.block: geglu}
  SwiGLU: {model.block: swiglu}
  none: {model.block: none}
