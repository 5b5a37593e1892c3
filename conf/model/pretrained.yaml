# @package _global_
# A saved model. evaluate.py and quantize.py always use it, by default with the newest training.
lr: 1.0e-4
seq_len: null
model:
  _target_: lmexp.Pretrained
  path: null # a model folder, a run, a sweep, or a Hub id with an optional @revision
