# @package _global_
# XoneLM and Llama × LuminaV and AdamW on TinyStories, as a plain sweep. study_contest.yaml holds a contest.
defaults:
  - override /data: tinystories
  - override /size: tiny

max_steps: 200
eval_interval: 40
eval_max_tokens: 32768
previews: []
data:
  max_documents: 2200

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: xonelm,llama
      optimizer: luminav,adamw
      lr: 0.0015,0.003,0.006,0.012,0.024
      seed: 0,1,2
