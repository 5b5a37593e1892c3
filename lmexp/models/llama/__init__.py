"""The Llama family."""

from lmexp.models.llama.model import Llama

__all__ = ["Llama"]
