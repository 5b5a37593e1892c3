# @package _global_
# LuminaV. docs/training.md has its update.
lr: ${size.lr.luminav}
weight_decay: 0.08
optimizer:
  _target_: lmexp.LuminaV
  _partial_: true
  lr: ${lr}
  weight_decay: ${weight_decay}
  betas: [0.9, 0.999]
  eps: 1.0e-8
  tau: 0.8 # a smaller value brings tanh nearer to a sign
  buffer: 2 # 1 keeps no second moment, which halves the state
  cautious: true # move only where the update agrees with the gradient
  bound: true # limit a step to 5% of the weight's size
  execution: auto # fused where there is a kernel; or fused, eager
