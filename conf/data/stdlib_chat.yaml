# Questions about the running Python's library, made from its docstrings and signatures.
defaults: [stdlib, _self_]
_target_: lmexp.data.StdlibChat
