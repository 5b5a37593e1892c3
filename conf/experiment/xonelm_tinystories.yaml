# @package _global_
# The settings of the published XoneLM run, for this project's own XoneLM. On a T4, `auto` picks its fp16.
# The batch size and the schedule are the base size's defaults.
defaults:
  - override /data: tinystories
  - override /size: base
  - override /optimizer: luminav
  - override /model: xonelm

lr: 8.0e-4
weight_decay: 0.08
max_tokens: 32000000
