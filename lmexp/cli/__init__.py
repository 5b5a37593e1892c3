"""The Hydra edge: a command line in, components built from the config, a task called."""

from lmexp.cli.main import evaluate, quantize, train

__all__ = ["evaluate", "quantize", "train"]
