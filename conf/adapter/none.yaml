# @package _global_
# All weights train. It is the default, and has a name for sweeps: adapter=none,lora.
adapter: null
