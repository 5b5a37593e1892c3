# Several sources, each drawn in proportion to its weight. See docs/data.md.
_target_: lmexp.data.Mixture
sources: null # {us: {path: a.jsonl, weight: 1}, maths: {path: b.jsonl, weight: 3}}; each takes the keys of chat.yaml
val_fraction: null # of each source without its own; null is 0.05
system: null # for each source without its own
dedup: null # for each source without its own; they are searched for duplicates together
filters: null # for each source without its own
exclude: null # for each source without its own
