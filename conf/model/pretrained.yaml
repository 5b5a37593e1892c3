# @package _global_
# A saved model. evaluate.py and quantize.py always use it, by default with the newest training.
lr: 1.0e-4
seq_len: null
model:
  _target_: lmexp.Pretrained
  path: null # a model folder, a run, a sweep, or a Hub id with an optional @revision
  max_positions: null # a new context length; by default the model's own, times the factor of rope_scaling
  rope_scaling: null # replaces the model's: linear, llama3 or yarn, as in {rope_type: yarn, factor: 4}
  windows: null # replaces its sliding windows, as in [64,null]; [null] removes them
