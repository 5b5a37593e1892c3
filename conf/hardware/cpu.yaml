# The CPU, also where there is a GPU.
defaults: [auto, _self_]
tier: cpu
