# @package _global_
lr: ${size.lr.luminav} # like LuminaV, it takes more than AdamW does
weight_decay: 0.1
optimizer:
  _target_: lmexp.Muon
  _partial_: true
  lr: ${lr}
  weight_decay: ${weight_decay}
  momentum: 0.95 # of the matrices
  betas: [0.9, 0.95] # these two are for AdamW, which takes the other parameters
  eps: 1.0e-8
