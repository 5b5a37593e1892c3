# @package _global_
# XoneLM and Llama × LuminaV, Muon and AdamW on TinyStories, as a contest.
defaults:
  - override /data: tinystories
  - override /size: tiny
  - override /search: contest

max_steps: 100
eval_interval: 25
eval_max_tokens: 16384
previews: []
search:
  max_seeds: 6
data:
  max_documents: 2200

hydra:
  sweeper:
    params:
      model: xonelm,llama
      optimizer: luminav,muon,adamw
