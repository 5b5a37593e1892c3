# @package _global_
# About 9 million parameters.
seq_len: 512
batch_size: 16
tokenizer:
  vocab_size: 8192
size:
  dim: 256
  num_layers: 8
  num_heads: 4
  num_kv_heads: 2
  kv_latent_dim: 64
  hub_size: 128
  num_specialized_hubs: 8
  num_terminals: 8
  slots_per_terminal: 8
  chunk_size: 128
  tokens: 16384000
  lr: { luminav: 2.0e-3, adamw: 1.5e-3 }
