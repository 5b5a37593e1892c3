# Ranks runs, and says which differences are real. With data.path=, it measures their models on that file. See docs/sweeps.md.
_target_: lmexp.tasks.Compare
runs: null # a sweep, a run, a folder of them or a glob, or a [list] of such; null is the newest sweep
metric: null # a number of result.json, such as domain_loss.code; null is the runs' headline
higher_is_better: null # null is the metric's own direction
by: null # a key or a [list] of keys, whose values are compared, each at its own best other settings
confidence: 0.95 # of every interval and verdict
margin: 0.01 # two settings are equal if the interval of their difference lies within this
