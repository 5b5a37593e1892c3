# Fits scaling laws to finished runs, predicts larger ones, and prices each entrant in compute. See docs/ladders.md.
_target_: lmexp.tasks.Scaling
runs: null # as for task=compare, or a table with parameters, tokens, loss, and optionally name and seed
predict: [] # as in [{parameters: 1.4e9, tokens: 2.9e10}]; with a name, for that entrant only
by: null # a key or a [list] of keys that tell the entrants apart; null is a ladder's own, or those that are no numbers
