question: Which norm, and where?
model: residual
base: {model.width: 48, model.depth: 8, train.epochs: 9}
arms:
  LayerNorm before: {model.norm: layer, model.norm_position: pre}
  LayerNorm after: {model.norm: layer, model.norm_position: post}
  LayerNorm around: {model.norm: layer, model.norm_position: sandwich}
  RMSNorm before: {model.norm: rms, model.norm_position: pre}
  RMSNorm after: {model.norm: rms, model.norm_position: post}
  RMSNorm around: {model.norm: rms, model.norm_position: sandwich}
  no norm: {model.norm: none}
