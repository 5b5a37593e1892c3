_target_: lmexp.XoneLM
_partial_: true # vocab_size comes from the tokenizer
dim: ${size.dim}
num_layers: ${size.num_layers}
num_heads: ${size.num_heads}
kv_latent_dim: ${size.kv_latent_dim} # what is cached of each token in each layer
hub_size: ${size.hub_size} # learned rows that every token sees; half carry the memory
num_specialized_hubs: ${size.num_specialized_hubs} # centroids that route the memory
num_terminals: ${size.num_terminals} # terminals × slots queries sum up a chunk
slots_per_terminal: ${size.slots_per_terminal}
chunk_size: ${size.chunk_size} # the window's reach, and how often the memory is updated
dropout: ${dropout}
# For ablations:
use_window: true # false sees the whole document, without decay
use_hub: true # false takes the memory with it
use_memory: true
use_positions: true
