# A CUDA GPU with 75 GB or more.
defaults: [auto, _self_]
tier: ultra
