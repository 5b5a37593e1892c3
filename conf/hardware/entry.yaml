# A CUDA GPU with 12 GB or more.
defaults: [auto, _self_]
tier: entry
