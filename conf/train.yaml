# Later groups outrank earlier ones, and the command line outranks them all.
defaults:
  - common
  - _self_
  - hardware: auto
  - data: stdlib
  - size: tiny
  - optimizer: luminav
  - model: xonelm
  - adapter: null # lora trains small layers beside frozen weights
  - task: pretrain
  - objective: null # the task's; docs/extending.md adds one
  - search: null # contest says which of the swept values is better, and ladder what that is worth at a larger size
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

lr: 1.0e-3 # the peak learning rate; lmexp's optimizers take theirs from the size
schedule: cosine # after the warm-up; or linear, constant, or wsd, which holds lr and then decays
decay_ratio: 0.2 # the share of the steps in which wsd decays
min_lr: null # where the decay ends; null is lr / 10
warmup_ratio: 0.05 # the share of the steps in which lr rises from 0
min_warmup_steps: 0 # the fewest such steps
weight_decay: 0.1 # never applied to norms and biases
grad_clip: 1.0 # the largest gradient norm; 0 is off
dropout: 0.0 # on the outputs of attention and MLP
neftune_alpha: 0.0 # the strength of NEFTune's embedding noise
z_loss_weight: 0.0 # of mean(logsumexp(logits)²)
batch_size: 8 # sequences in one optimizer step, over all processes
seq_len: null # tokens in a sequence; null is the model's context, up to 2,048

max_steps: null # the length of training
max_tokens: null # the length, without max_steps
max_bytes: null # the length in bytes of text, which is the same for any tokenizer, without either
epochs: null # the length, without any of these; null is the task's default

eval_interval: null # steps between evaluations; null is a fifth of the run, up to 500
eval_max_tokens: 131072 # a fixed sample of a larger validation split; null is all of it
early_stopping_patience: null # stop after this many evaluations without a new best loss
previews: null # [{label: …, prompt: …, length: 48}]; null takes held-out prompts, [] shows none
score_samples: 0 # end task=sft or task=grpo by scoring best/'s answers to this many held-out prompts
scorers: [] # more measures of an answer, as in [final_number,my_module.my_scorer]
benchmarks: null # run on best/ at the end, as in [arc_easy,my_questions.jsonl]
benchmarks_chat: null # true asks them through the chat template

log_interval: 10 # steps between rows of metrics.jsonl
diagnostics: false # true also logs each block's gradient, update, activations and attention logits
save_interval: null # steps between checkpoints; null is eval_interval
keep_checkpoints: null # null keeps 2, but none once a sweep's job has finished
save_dtype: null # of best/ and final/: fp32, bf16 or fp16; null is the source model's, or fp32

compile: auto # torch.compile; auto is on for 5,000 steps or more on CUDA; a CPU needs a C++ compiler
resume: null # a run folder to continue
init_weights: null # a .pt state dict to start from

tokenizer:
  path: null # a tokenizer.json, a folder or a Hub id; null trains a byte-level BPE
  vocab_size: 2048 # of the tokenizer that is trained; the size sets it
  chat_template: null # a Jinja file, in place of the model's own
  template_args: null # its variables, as in {enable_thinking: false}
