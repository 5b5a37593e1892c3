"""One module for each `task=`. These names are the `_target_`s, and what a task of your own builds on."""

from lmexp.tasks.evaluate.benchmark import Benchmark
from lmexp.tasks.evaluate.clean import Clean
from lmexp.tasks.evaluate.compare import Compare
from lmexp.tasks.evaluate.dashboard import Dashboard
from lmexp.tasks.evaluate.doctor import Doctor
from lmexp.tasks.evaluate.draft import Draft
from lmexp.tasks.evaluate.generate import Generate
from lmexp.tasks.evaluate.loss import Loss
from lmexp.tasks.evaluate.push import Push
from lmexp.tasks.evaluate.runs import Runs
from lmexp.tasks.evaluate.scaling import Scaling
from lmexp.tasks.evaluate.score import Score
from lmexp.tasks.evaluate.serve import Serve
from lmexp.tasks.job import Job
from lmexp.tasks.quantize.task import Quantize
from lmexp.tasks.task import Task
from lmexp.tasks.train.base import TrainingTask
from lmexp.tasks.train.distill import Distill
from lmexp.tasks.train.dpo import Dpo
from lmexp.tasks.train.grpo import Grpo
from lmexp.tasks.train.prepare import Prepare
from lmexp.tasks.train.pretrain import Pretrain
from lmexp.tasks.train.sft import FineTune

__all__ = [
    "Benchmark",
    "Clean",
    "Compare",
    "Dashboard",
    "Distill",
    "Doctor",
    "Dpo",
    "Draft",
    "FineTune",
    "Generate",
    "Grpo",
    "Job",
    "Loss",
    "Prepare",
    "Pretrain",
    "Push",
    "Quantize",
    "Runs",
    "Scaling",
    "Score",
    "Serve",
    "Task",
    "TrainingTask",
]
