question: What does each step from a linear model to a Mixer add?
model: residual
contrasts: previous
base: {model.width: 48, model.depth: 4, train.epochs: 6}
# Each rung is the one above it with one change.
arms:
  linear: &linear {model.activation: none, model.norm: none, model.skip: false, model.expansion: 1}
  GELU: &gelu {<<: *linear, model.activation: gelu}
  norm: &norm {<<: *gelu, model.norm: layer}
  skip: &skip {<<: *norm, model.skip: true}
  4× wide: &wide {<<: *skip, model.expansion: 4}
  patches: &patches {<<: *wide, model.stem: patches, model.positions: true}
  token mixing: {<<: *patches, model.token_mixing: mlp}
