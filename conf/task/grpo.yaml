# @package _global_
# Reinforcement learning from rewards, from model=pretrained. batch_size counts prompts. See docs/rewards.md.
defaults:
  - override /data: chat
  - override /optimizer: adamw

lr: ${if_set:${oc.select:adapter,null},3.0e-4,1.0e-5} # the first with an adapter, the second without
batch_size: 4
weight_decay: 0.0
log_interval: 1
task:
  _target_: lmexp.tasks.Grpo
  rewards: null # summed, as in [final_number,my_rewards.brief]; exact_match, rouge_l and json_fields are built in too
  group_size: 8 # answers to each prompt
  max_new_tokens: 128 # of each answer
  temperature: 1.0 # of sampling, and of the distribution that is trained
  beta: 0.0 # the weight of the KL to the starting model
  schema: null # a JSON Schema's file, which every answer then follows
  eval_prompts: 128 # held-out prompts that are answered greedily at each evaluation
  default_max_steps: 100 # the length, if no other is given
