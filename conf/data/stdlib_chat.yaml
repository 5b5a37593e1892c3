# Questions about the running Python's library, made from its docstrings and signatures.
defaults: [stdlib, _self_]
_target_: lmexp.data.StdlibChat
val_fraction: 0.05
system: null # the system text of each conversation
