question: How should tokens be mixed?
model: mixer
budget: params
# With positions, the arms that cannot tell tokens apart still know where each one is.
base: {model.width: 48, model.depth: 3, model.positions: true, train.epochs: 5}
grid:
  model.token_mixing: [mlp, linear, gating, pool, none]
