# Lists runs and sweeps, each with its date, the settings that differ, its state, headline and size.
_target_: lmexp.tasks.Runs
path: outputs # a run, a sweep, or a folder of them
