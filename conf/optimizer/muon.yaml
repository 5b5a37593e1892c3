# @package _global_
# Muon for the matrices, and AdamW, with betas and eps, for the rest. Like LuminaV, it takes a higher lr than AdamW.
lr: ${size.lr.luminav}
weight_decay: 0.1
optimizer:
  _target_: lmexp.Muon
  _partial_: true
  lr: ${lr}
  weight_decay: ${weight_decay}
  momentum: 0.95 # of the matrices
  betas: [0.9, 0.95]
  eps: 1.0e-8
