# @package _global_
# AdamW, fused.
lr: ${size.lr.adamw}
weight_decay: 0.1
optimizer:
  _target_: lmexp.AdamW
  _partial_: true
  lr: ${lr}
  weight_decay: ${weight_decay}
  betas: [0.9, 0.95] # the decay of the first and the second moment
  eps: 1.0e-8 # added to the divisor
