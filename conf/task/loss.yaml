# The loss on held-out text.
_target_: lmexp.tasks.Loss
