_target_: lmexp.tasks.Loss
