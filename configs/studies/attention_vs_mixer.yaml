question: On images, does attention mix tokens better than an MLP does?
budget: params
# Both get the Mixer's stem and depth.
base: {model.patch_count: 49, model.patch_overlap: 1, model.depth: 2, train.epochs: 6}
arms:
  mixer: {model: mixer}
  transformer: {model: transformer}
