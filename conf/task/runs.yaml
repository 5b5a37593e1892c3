# Lists runs, each with its state, headline and size.
_target_: lmexp.tasks.Runs
path: outputs # a run, a sweep, or a folder of them
