"""The finished parts of a long quantization, kept so that it can continue after a kill."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from lmexp.runtime.files import check_format, write_bytes

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Journal:
    """A safetensors file for each part. Without a folder it keeps nothing."""

    folder: Path | None = None

    def has(self, part: str) -> bool:
        return self.folder is not None and self._file(part).exists()

    def read(self, part: str, device: torch.device) -> dict[str, Tensor]:
        with safe_open(self._file(part), "pt") as file:
            check_format(self._file(part), int(file.metadata()["format_version"]), FORMAT_VERSION)
            return {name: file.get_tensor(name).to(device, copy=True) for name in file.keys()}  # noqa: SIM118

    def write(self, part: str, tensors: dict[str, Tensor]) -> None:
        if self.folder is not None:
            self.folder.mkdir(exist_ok=True)
            copies = {name: each.detach().cpu().contiguous().clone() for name, each in tensors.items()}
            write_bytes(self._file(part), save(copies, {"format_version": str(FORMAT_VERSION)}))

    def _file(self, part: str) -> Path:
        assert self.folder is not None
        return self.folder / f"{part}.safetensors"
