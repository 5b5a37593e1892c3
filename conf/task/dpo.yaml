# @package _global_
# Direct preference optimization, from model=pretrained. See docs/preferences.md.
defaults:
  - override /data: preferences

lr: ${if_set:${oc.select:adapter,null},1.0e-4,1.0e-5} # with an adapter, and without
batch_size: 8 # pairs
weight_decay: 0.0
task:
  _target_: lmexp.tasks.Dpo
  beta: 0.1 # a higher one keeps the model closer to where it started
  default_epochs: 1 # the length, if no other is given
