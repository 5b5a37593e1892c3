"""`model=pretrained`: a model that exists already."""

from functools import cached_property
from pathlib import Path

from lmexp.checks import UserError
from lmexp.models.folder import model_fingerprint, read_config
from lmexp.models.locate import locate
from lmexp.models.weights import weight_files

LONGEST_DEFAULT_SEQ_LEN = 2048


class Pretrained:
    def __init__(self, path: str | None = None) -> None:
        self.path = path

    @cached_property
    def folder(self) -> Path:
        if not self.path:
            raise UserError("model=pretrained needs model.path=<a model folder, a run, a sweep or a Hub id>.")
        folder = locate(self.path)
        read_config(folder)  # an architecture that lmexp lacks is the first thing to say
        weight_files(folder)
        return folder

    @cached_property
    def fingerprint(self) -> str:
        return model_fingerprint(self.folder)

    @property
    def default_seq_len(self) -> int:
        context = read_config(self.folder)[1].get("max_positions") or LONGEST_DEFAULT_SEQ_LEN
        return min(context, LONGEST_DEFAULT_SEQ_LEN)
