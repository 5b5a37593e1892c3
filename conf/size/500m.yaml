# @package _global_
# About 520 million parameters.
seq_len: 2048
batch_size: 128
tokenizer:
  vocab_size: 64000
size:
  dim: 1280
  num_layers: 24
  num_heads: 20
  num_kv_heads: 4
  kv_latent_dim: 128
  hub_size: 512
  num_specialized_hubs: 12
  num_terminals: 32
  slots_per_terminal: 16
  chunk_size: 1024
  tokens: 10000000000
  lr: { luminav: 4.0e-4, adamw: 3.0e-4 }
