# Frees the checkpoints of finished runs, and the jobs that a sweep has set aside. Models and results stay.
_target_: lmexp.tasks.Clean
path: outputs # a run, a sweep, or a folder of them
cache: false # true also removes the cached token stores, which are built again when needed
confirm: false # false only shows what would be freed
