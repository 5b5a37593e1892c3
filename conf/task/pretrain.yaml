# @package _global_
# Next-token prediction on text.
z_loss_weight: 1.0e-4
task:
  _target_: lmexp.tasks.Pretrain
  default_tokens: ${size.tokens} # the length, if no other is given
