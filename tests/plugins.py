"""For tests that write modules of a user's own, or stop a run."""

import importlib
import itertools
import signal
import sys

from torch.optim.optimizer import register_optimizer_step_post_hook

from lmexp.models.base import MODEL_TYPES


def forget_plugins():
    """As a new process would not know the modules named my_…"""
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]
    for model_type in [key for key, each in MODEL_TYPES.items() if each.__module__.startswith("my_")]:
        del MODEL_TYPES[model_type]
    importlib.invalidate_caches()


def stop_at_step(step):
    """Within this context, the job gets SIGTERM during that optimizer step."""
    steps = itertools.count(1)
    return register_optimizer_step_post_hook(
        lambda *_: signal.raise_signal(signal.SIGTERM) if next(steps) == step else None
    )
