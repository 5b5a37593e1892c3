# @package _global_
# About a million parameters: a minute or two on two CPU cores.
seq_len: 256
batch_size: 8
tokenizer:
  vocab_size: 2048
size:
  dim: 128
  num_layers: 4
  num_heads: 4
  num_kv_heads: 2 # Llama only; the next six are XoneLM's
  kv_latent_dim: 32
  hub_size: 32
  num_specialized_hubs: 4
  num_terminals: 4
  slots_per_terminal: 4
  chunk_size: 64
  tokens: 819200 # the default length of pretraining
  lr: { luminav: 6.0e-3, adamw: 3.0e-3 } # each optimizer's default
