"""The Llama family."""

from lmexp.models.llama.model import Llama
from lmexp.models.llama.nanochat import NanoChat

__all__ = ["Llama", "NanoChat"]
