# A new Llama, with the dimensions of size=.
_target_: lmexp.Llama
_partial_: true # vocab_size comes from the tokenizer
dim: ${size.dim}
num_layers: ${size.num_layers}
num_heads: ${size.num_heads}
num_kv_heads: ${size.num_kv_heads}
mlp_dim: null # null is 3 × dim
max_positions: ${seq_len} # the context of the saved model
rope_theta: 10000.0 # the base of the rotary positions
norm_eps: 1.0e-6 # of RMSNorm
tie_embeddings: true # the head shares the embeddings' weights
dropout: ${dropout}
qk_norm: null # true normalizes each head's queries and keys
mlp: null # swiglu (as null), geglu, relu2, gelu, or your class as module.Class; a list is repeated over the layers
attention: null # your subclass of lmexp.Attention, or a list as for mlp
norm: null # your class, in place of RMSNorm
logit_softcap: null # c turns the logits into c × tanh(logits / c)
windows: null # sliding windows, repeated over the layers, as in [64,null], where null sees the whole document
rope_scaling: null # linear, llama3 or yarn, as in {rope_type: yarn, factor: 4}
