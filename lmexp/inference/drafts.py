"""Opening a draft, whose ids must mean what the target's do."""

from collections.abc import Collection, Mapping
from pathlib import Path

import torch

from lmexp.checks import UserError
from lmexp.data.tokenizer import Tokenizer
from lmexp.models.base import LanguageModel
from lmexp.models.formats.folder import load_model, load_tokenizer, locate_loadable


def load_draft(
    path: str | Path,
    tokenizer: Tokenizer,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
) -> LanguageModel:
    """Like `load_model`, but refuses a draft whose tokenizer gives other ids than the target's `tokenizer`."""
    folder = locate_loadable(path)
    if (folder / "tokenizer.json").exists():
        check_tokenizers(tokenizer, load_tokenizer(folder), str(path))
    return load_model(folder, device, dtype)


def check_tokenizers(target: Tokenizer, draft: Tokenizer, name: str) -> None:
    added = [t.content for each in (target, draft) for t in each.backend.get_added_tokens_decoder().values()]
    check_vocabularies(target.backend.get_vocab(), draft.backend.get_vocab(), set(added), name)


def check_vocabularies(
    target: Mapping[str, int], draft: Mapping[str, int], added: Collection[str], name: str
) -> None:
    """One may go on where the other ends, but only with `added` tokens, such as one for padding."""
    shared = min(max(target.values()), max(draft.values()))
    differing = [
        index for token, index in target.items() ^ draft.items() if index <= shared or token not in added
    ]
    if differing:
        first = min(differing)
        ours, theirs = (
            next((repr(token) for token, index in each.items() if index == first), "no token")
            for each in (target, draft)
        )
        raise UserError(
            f"The tokenizer of the draft {name} gives other ids than the target's: "
            f"{first} is {ours} to the target, but {theirs} to the draft. "
            "Use a draft that shares the target's tokenizer, or train one with task=distill."
        )
