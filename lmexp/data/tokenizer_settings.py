"""The keys under `tokenizer`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmexp.checks import Count, UserError
from lmexp.data.readers.files import open_text
from lmexp.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class TokenizerSettings:
    path: str | None = None
    vocab_size: Count = 2048
    chat_template: str | None = None
    template_args: dict[str, Any] | None = None

    file_keys = ("chat_template",)
    location_keys = ("path",)

    def apply(self, tokenizer: Tokenizer, needs_template: bool = False) -> Tokenizer:
        """With the template and its arguments. `needs_template` gives lmexp's own to one that has none."""
        if self.chat_template:
            tokenizer = tokenizer.with_template(self._template_source(Path(self.chat_template)))
        elif needs_template:
            tokenizer = tokenizer.for_chat()
        return tokenizer.with_template_args(self.template_args) if self.template_args else tokenizer

    def _template_source(self, file: Path) -> str:
        if "{" in str(file) or not file.is_file():
            raise UserError(
                f"tokenizer.chat_template: there is no file {str(file)[-200:]}. Give a Jinja file."
            )
        with open_text(file, "utf-8") as text:
            source = text.read()
        if "messages" not in source or file.suffix == ".json":
            raise UserError(
                f"tokenizer.chat_template: {file} is not a chat template. Give the Jinja text alone."
            )
        return source
