# @package _global_
# LoRA on a float or quantized base, with model=pretrained. See docs/adapters.md.
lr: 1.0e-3
adapter:
  rank: 16 # of each layer's update
  alpha: 32 # the update is scaled by alpha / rank
  targets: null # layers, as in [q_proj,v_proj]; null is every linear layer of the blocks that PEFT can adapt
  dropout: 0.0 # on the adapter's input
