# A new model of nanochat's architecture, with the dimensions of size=.
_target_: lmexp.NanoChat
_partial_: true # vocab_size comes from the tokenizer
dim: ${size.dim}
num_layers: ${size.num_layers}
num_heads: ${size.num_heads}
num_kv_heads: ${size.num_kv_heads}
mlp_dim: null # null is 4 × dim
max_positions: ${seq_len} # the context of the saved model
rope_theta: 10000.0 # the base of the rotary positions
norm_eps: 1.0e-6 # of RMSNorm, which has no weights here
tie_embeddings: false # true makes the head share the embeddings' weights
dropout: ${dropout}
qk_norm: true # normalizes each head's queries and keys
mlp: relu2 # or swiglu, geglu, gelu, or your class as module.Class; a list is repeated over the layers
attention: null # your subclass of lmexp.Attention, or a list as for mlp
norm: null # your class, in place of RMSNorm
logit_softcap: 15.0 # c turns the logits into c × tanh(logits / c); null leaves them as they are
windows: null # sliding windows, repeated over the layers, as in [64,null], where null sees the whole document
rope_scaling: null # linear, llama3 or yarn, as in {rope_type: yarn, factor: 4}
