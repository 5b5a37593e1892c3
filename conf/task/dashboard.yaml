# Saves a workspace in wandb.entity's wandb.project. See docs/sharing.md.
_target_: lmexp.tasks.Dashboard
title: lmexp # the name of the saved view
