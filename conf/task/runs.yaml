_target_: lmexp.tasks.Runs
path: outputs # a run, a sweep, or a folder of them
