"""One module for each `task=`. These names are the `_target_`s."""

from lmexp.tasks.compare import Compare
from lmexp.tasks.dashboard import Dashboard
from lmexp.tasks.distill import Distill
from lmexp.tasks.draft import Draft
from lmexp.tasks.generate import Generate
from lmexp.tasks.loss import Loss
from lmexp.tasks.prepare import Prepare
from lmexp.tasks.pretrain import Pretrain
from lmexp.tasks.push import Push
from lmexp.tasks.quantize import Quantize
from lmexp.tasks.score import Score
from lmexp.tasks.sft import FineTune

__all__ = [
    "Compare",
    "Dashboard",
    "Distill",
    "Draft",
    "FineTune",
    "Generate",
    "Loss",
    "Prepare",
    "Pretrain",
    "Push",
    "Quantize",
    "Score",
]
