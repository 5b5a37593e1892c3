# A CUDA GPU with under 12 GB.
defaults: [auto, _self_]
tier: budget
