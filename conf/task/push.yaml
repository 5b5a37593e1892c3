# Uploads a saved model to hub.repo_id. See docs/sharing.md.
_target_: lmexp.tasks.Push
