"""Models on disk: the folder, its weights, and how a path leads to one."""
