# @package _global_
# Fine-tuning on conversations. See docs/fine-tuning.md.
defaults:
  - override /data: stdlib_chat

neftune_alpha: 5.0
batch_size: 8
weight_decay: 0.01
task:
  _target_: lmexp.tasks.FineTune
  default_epochs: 2 # the length, if no other is given
  max_new_tokens: 128 # of each answer that score_samples asks for
