question: How should tokens be mixed?
model: mixer
budget: params
# With positions, the arms that cannot tell tokens apart still know where each one is.
base: {train.epochs: 2.5}
grid:
  model.token_mixing: [mlp, linear, gating, pool, none]
