"""XoneLM."""

from lmexp.models.xonelm.model import XoneLM

__all__ = ["XoneLM"]
