# @package _global_
z_loss_weight: 1.0e-4
task:
  _target_: lmexp.tasks.Pretrain
  default_tokens: ${oc.select:size.tokens,1024000} # the length, if no other is given
