# @package _global_
# Fine-tuning for a model of about 500M parameters. Give model.path and your data.
defaults:
  - override /optimizer: adamw
  - override /model: pretrained
  - override /task: sft

seq_len: 2048
batch_size: 128
epochs: 3
lr: 3.2e-5
min_lr: 2.0e-6
warmup_ratio: 0.04
min_warmup_steps: 10
weight_decay: 0.01
grad_clip: 1.0
dropout: 0.05
z_loss_weight: 0.0
neftune_alpha: 5.0
eval_interval: 500
