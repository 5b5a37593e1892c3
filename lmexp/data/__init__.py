"""Files → records → token store → batches. These names are the `_target_`s and what a plugin builds on."""

from lmexp.data.chat.preferences import PreferenceData
from lmexp.data.chat.source import ChatData
from lmexp.data.mixture import Mixture
from lmexp.data.readers.text import TextData
from lmexp.data.records import Record, Turn
from lmexp.data.source import DataSource
from lmexp.data.stdlib import StdlibChat, StdlibText
from lmexp.data.tokens import TokenData

__all__ = [
    "ChatData",
    "DataSource",
    "Mixture",
    "PreferenceData",
    "Record",
    "StdlibChat",
    "StdlibText",
    "TextData",
    "TokenData",
    "Turn",
]
