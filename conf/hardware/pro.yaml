# A CUDA GPU with 20 GB or more.
defaults: [auto, _self_]
tier: pro
