# @package _global_
# About 54 million parameters.
seq_len: 2048
batch_size: 8
tokenizer:
  vocab_size: 32000
size:
  dim: 512
  num_layers: 12
  num_heads: 8
  num_kv_heads: 4
  kv_latent_dim: 64
  hub_size: 512
  num_specialized_hubs: 12
  num_terminals: 32
  slots_per_terminal: 16
  chunk_size: 1024
  tokens: 32000000
  lr: { luminav: 8.0e-4, adamw: 6.0e-4 }
