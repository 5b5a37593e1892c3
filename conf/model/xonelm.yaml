# A new XoneLM, with the dimensions of size=. The use_ keys are for ablations.
_target_: lmexp.XoneLM
_partial_: true # vocab_size comes from the tokenizer
dim: ${size.dim}
num_layers: ${size.num_layers}
num_heads: ${size.num_heads}
kv_latent_dim: ${size.kv_latent_dim}
hub_size: ${size.hub_size}
num_specialized_hubs: ${size.num_specialized_hubs}
num_terminals: ${size.num_terminals}
slots_per_terminal: ${size.slots_per_terminal}
chunk_size: ${size.chunk_size}
dropout: ${dropout}
use_window: true # false sees the whole document, without decay
use_hub: true # false takes the memory with it
use_memory: true # false carries nothing from one chunk to the next
use_positions: true # false adds no position to the embeddings
mlp: null # swiglu (as null), geglu, relu2, gelu, or your class as module.Class; a list is repeated over the layers
norm: null # your class, in place of RMSNorm
logit_softcap: null # c turns the logits into c × tanh(logits / c)
