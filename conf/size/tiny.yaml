# @package _global_
# About a million parameters: a minute or two on two CPU cores.
seq_len: 256
batch_size: 8
tokenizer:
  vocab_size: 2048
size:
  dim: 128 # the width of the model
  num_layers: 4 # blocks
  num_heads: 4 # of attention
  num_kv_heads: 2 # Llama: heads of keys and values
  kv_latent_dim: 32 # XoneLM: what is cached of each token in each layer
  hub_size: 32 # XoneLM: learned rows that every token sees; half carry the memory
  num_specialized_hubs: 4 # XoneLM: centroids that route the memory
  num_terminals: 4 # XoneLM: terminals × slots queries sum up a chunk
  slots_per_terminal: 4 # XoneLM: those slots
  chunk_size: 64 # XoneLM: the window's reach, and how often the memory is updated
  tokens: 819200 # the default length of pretraining
  lr: { luminav: 6.0e-3, adamw: 3.0e-3 } # each optimizer's default
