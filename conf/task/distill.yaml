# @package _global_
# Trains a draft. model= and size= describe it, unless target_layers is set. It takes the target's tokenizer. See docs/drafts.md.
defaults:
  - override /model: auto

task:
  _target_: lmexp.tasks.Distill
  target: null # a model folder, a run, a sweep or a Hub id
  target_layers: null # start from these layers of the target, as in [0,5,11], or from so many, evenly spread; lr is then 1e-4 by default
  label_weight: 0.0 # the share of the loss that is cross-entropy on the data's labels; the rest is KL
  default_tokens: ${size.tokens} # the length on text, if no other is given
  default_epochs: 2 # the same on chat data
  on_policy: false # true has the student answer the prompts, and learn the target's distribution at its own tokens
  max_new_tokens: 128 # of each such answer
  eval_prompts: 64 # held-out prompts that the student then answers at each evaluation
