# A CUDA GPU with 30 GB or more.
defaults: [auto, _self_]
tier: high
