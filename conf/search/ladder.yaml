# @package _global_
# Trains each entrant at several sizes, and says what it saves in compute. The entrants are the swept values. See docs/ladders.md.
defaults:
  - override /size: scaled

search:
  _target_: lmexp.Ladder
  depths: [1, 2, 3, 4] # the rungs, three or more
  predict: null # a larger depth, whose loss is predicted
  tune: [lr] # the keys that are tuned on the two smallest rungs; the first is checked on further ones
  max_seeds: 5 # of the smallest rungs; the largest gets one
  max_runs: null # a budget, which counts the runs of earlier launches too

hydra:
  mode: MULTIRUN
