_target_: lmexp.Llama
_partial_: true # vocab_size comes from the tokenizer
dim: ${size.dim}
num_layers: ${size.num_layers}
num_heads: ${size.num_heads}
num_kv_heads: ${size.num_kv_heads}
mlp_dim: null # null is 3 × dim
max_positions: ${seq_len} # the context of the saved model
rope_theta: 10000.0
norm_eps: 1.0e-6
tie_embeddings: true
dropout: ${dropout}
