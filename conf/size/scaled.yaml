# @package _global_
# One dial, size.depth, sets every size and the length of pretraining. See docs/ladders.md.
seq_len: 256
batch_size: ${times:2,${size.depth}} # so that it stays small beside the shortest run
schedule: wsd # under which a shorter run can branch off a longer one
tokenizer:
  vocab_size: 2048
size:
  depth: 4 # blocks, and heads of attention
  aspect: 32 # the width for each block, which is also that of a head
  tokens_per_parameter: 20 # the default length of pretraining; the embedding counts too
  dim: ${times:${size.aspect},${size.depth}}
  num_layers: ${size.depth}
  num_heads: ${size.depth}
  num_kv_heads: ${size.depth}
  kv_latent_dim: ${times:8,${size.depth}}
  hub_size: ${times:8,${size.depth}}
  num_specialized_hubs: ${size.depth}
  num_terminals: 4
  slots_per_terminal: ${size.depth}
  chunk_size: 64
  tokens: null # tokens_per_parameter takes its place
  lr: # each optimizer's default
    luminav: ${divided:0.024,${size.depth}}
    adamw: ${divided:0.012,${size.depth}}
