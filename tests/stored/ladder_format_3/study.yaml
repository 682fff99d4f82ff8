question: Does gating help?
seeds: 3
base:
  model.name: residual
  data.dataset: digits
  model.depth: 1
  model.width: 8
  model.parametrization: mup
  model.base_width: 8
  train.steps: 20
  train.learning_rate: 0.01
  train.schedule: wsd
  probes.enabled: false
metric: loss
arms:
  gelu:
    model.block: ffn
  swiglu:
    model.block: swiglu
sizes: 1.2k,3.4k
