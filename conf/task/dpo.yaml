# @package _global_
# Direct preference optimization, from model=pretrained. batch_size counts pairs. See docs/preferences.md.
defaults:
  - override /data: preferences

lr: ${if_set:${oc.select:adapter,null},1.0e-4,1.0e-5} # the first with an adapter, the second without
batch_size: 8
weight_decay: 0.0
task:
  _target_: lmexp.tasks.Dpo
  beta: 0.1 # a higher one keeps the model closer to where it started
  default_epochs: 1 # the length, if no other is given
