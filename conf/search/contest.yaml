# @package _global_
# Tunes each entrant alike, then judges them on fresh seeds. The entrants are the swept values. See docs/contests.md.
search:
  _target_: lmexp.Contest
  tune: [lr, warmup_ratio] # the keys that each entrant gets its own best values of
  max_seeds: 9 # fresh ones; the pairs are judged after every third
  margin: 0.01 # two entrants are equal if the interval of their difference lies within this
  max_runs: null # a budget, which counts the runs of earlier launches too
  across: null # a swept key, such as size or data; each of its values gets a contest of its own
  metric: null # a number of result.json; null is the task's headline

hydra:
  mode: MULTIRUN
