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
