"""The Hydra edge: a command line in, components built from the config, a task called."""

from lmexp.cli.main import evaluate, train

__all__ = ["evaluate", "train"]
