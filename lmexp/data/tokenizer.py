"""A tokenizer with its special tokens and chat template, stored as transformers stores them."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from lmexp.checks import MAX_VOCAB_SIZE, UserError, check_limit, listed
from lmexp.data.chat.template import CHAT_TOKENS, CONTENT_TAGS, DEFAULT_TEMPLATE, ChatTemplate, with_defaults
from lmexp.runtime.files import digest, read_json, write_json, write_text

END_OF_TEXT = "<|endoftext|>"
TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja", "generation_config.json", "config.json",
)  # fmt: skip
# Of a source's tokenizer_config.json, these would have transformers build something else than tokenizer.json.
UNKEPT_SETTINGS = (
    "tokenizer_class", "auto_map", "processor_class", "backend", "added_tokens_decoder", "chat_template",
    "add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "name_or_path", "is_local", "local_files_only",
)  # fmt: skip
MARKER = re.compile(r"<[|｜][^\s<>|｜]+[|｜]>|<(?:start|end)_of_turn>")
LONG_TEXT = 10_000  # characters
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class Tokenizer:
    """Text is always text: spelling a special token never produces its id."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        named_tokens: dict[str, str],
        chat_template: str | None = None,
        stop_ids: Iterable[int] = (),
        settings: dict[str, Any] | None = None,
        generation_settings: dict[str, Any] | None = None,
    ) -> None:
        """The settings are a source's tokenizer_config.json and generation_config.json, which `save` keeps."""
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        self.backend, self.named_tokens, self.chat_template = backend, named_tokens, chat_template
        self._declared_stop_ids = set(stop_ids)
        eos = backend.token_to_id(named_tokens.get("eos_token", ""))
        self._eos_ids = [] if eos is None else [eos]
        self.settings, self.generation_settings = settings or {}, generation_settings or {}
        self._size = max(backend.get_vocab().values()) + 1
        if self._size > MAX_VOCAB_SIZE:
            raise UserError(f"tokenizer.json has {self._size:,} ids, and the limit is {MAX_VOCAB_SIZE:,}.")

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> "Tokenizer":
        """A byte-level BPE. One token both starts and ends a document."""
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        if vocab_size <= len(alphabet):
            raise UserError(f"tokenizer.vocab_size must be above {len(alphabet)}: every byte needs a token.")
        check_limit("tokenizer.vocab_size", vocab_size, MAX_VOCAB_SIZE)
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=alphabet,
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        backend.post_processor = processors.TemplateProcessing(
            single=f"{END_OF_TEXT} $A", special_tokens=[(END_OF_TEXT, backend.token_to_id(END_OF_TEXT))]
        )
        return cls(backend, dict.fromkeys(("bos_token", "eos_token", "pad_token"), END_OF_TEXT))

    @classmethod
    def load(cls, path: Path) -> "Tokenizer":
        """From a folder, or from a tokenizer.json and what lies beside it."""
        file = path if path.is_file() else path / "tokenizer.json"
        if not file.is_file():
            raise UserError(f"{path} has no tokenizer.json. Save the tokenizer there in that format.")
        try:
            backend = tokenizers.Tokenizer.from_file(str(file))
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"{file} is not a tokenizer file ({error}). Restore it.") from None

        def optional(name: str) -> dict[str, Any]:
            return read_json(file.with_name(name)) if file.with_name(name).exists() else {}

        config = optional("special_tokens_map.json") | optional("tokenizer_config.json")
        named = {}
        for name, value in config.items():
            token = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and token and isinstance(token, str):
                named[name] = token
        settings = {
            name: value
            for name, value in config.items()
            if name not in (*UNKEPT_SETTINGS, *named) and not name.endswith("_file")
        }
        generation = optional("generation_config.json")
        stops = (optional("config.json") | generation).get("eos_token_id")
        stop_ids = [each for each in listed(stops) if each is not None]
        return cls(backend, named, _read_template(file.parent, config), stop_ids, settings, generation)

    def save(self, folder: Path) -> None:
        self.backend.save(str(folder / "tokenizer.json"))
        # This class takes tokenizer.json as it is; a model's own class may rebuild parts of it.
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        inputs = {"model_input_names": ["input_ids", "attention_mask"]}
        write_json(folder / "tokenizer_config.json", config | inputs | self.settings | self.named_tokens)
        if self.chat_template:
            write_text(folder / "chat_template.jinja", self.chat_template)
        pad = self.backend.token_to_id(self.named_tokens.get("pad_token", ""))
        ids = {
            "bos_token_id": self.start_id,
            "eos_token_id": sorted(self.stop_ids),
            "pad_token_id": self.end_id if pad is None else pad,
        }
        write_json(folder / "generation_config.json", self.generation_settings | ids)

    def __len__(self) -> int:
        return self._size

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """`add_special_tokens` puts the start token in front, if this tokenizer uses one."""
        if len(text) > LONG_TEXT:  # only the batch call lets other threads run meanwhile
            ids = self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        else:
            ids = self.backend.encode(text, add_special_tokens=False).ids
        return [*self._prefix, *ids] if add_special_tokens else ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """Tags such as <tool_call> are part of the text, even if they are marked as special."""
        shown = [index for index in ids if index not in self._hidden_ids] if skip_special_tokens else ids
        return self.backend.decode(list(shown), skip_special_tokens=False)

    @cached_property
    def _hidden_ids(self) -> frozenset[int]:
        added = self.backend.get_added_tokens_decoder().items()
        return frozenset(
            i for i, token in added if token.special and not CONTENT_TAGS.fullmatch(token.content)
        )

    def for_chat(self) -> "Tokenizer":
        """Itself if it has a chat template; else a copy with lmexp's template and the tokens for it."""
        if self.chat_template:
            return self
        template = ("{{ bos_token }}" if self._prefix else "") + DEFAULT_TEMPLATE
        named = {"eos_token": str(self.backend.id_to_token(self.end_id))}
        if self._prefix:
            named["bos_token"] = str(self.backend.id_to_token(self.start_id))
        return self._changed(template, CHAT_TOKENS, **named)

    def with_template(self, source: str) -> "Tokenizer":
        """A copy with this chat template. Its markers, such as <|im_end|>, become tokens if they are none."""
        sample = self._changed(source).template.sample
        added = {token.content for token in self.backend.get_added_tokens_decoder().values()}
        missing = [marker for marker in dict.fromkeys(MARKER.findall(sample)) if marker not in added]
        return self._changed(source, missing)

    def with_template_args(self, arguments: dict[str, Any]) -> "Tokenizer":
        return self._changed(with_defaults(self.chat_template or "", arguments))

    def _changed(self, template: str, new_tokens: Sequence[str] = (), **renamed: str) -> "Tokenizer":
        backend = self.backend_with_special_tokens()
        backend.add_special_tokens(list(new_tokens))
        named, stop_ids = self.named_tokens | renamed, [*self._declared_stop_ids, *self._eos_ids]
        return Tokenizer(backend, named, template, stop_ids, self.settings, self.generation_settings)

    @cached_property
    def template(self) -> ChatTemplate:
        if not self.chat_template:
            raise UserError(
                "This model has no chat template. Use plain prompts, or fine-tune it with task=sft."
            )
        ids = [*self._eos_ids, self.end_id, *sorted(self._declared_stop_ids)]
        stops = [token for index in ids if (token := self.backend.id_to_token(index))]
        return ChatTemplate(self.chat_template, self.backend, self.named_tokens, stops)

    @property
    def special_tokens(self) -> list[str]:
        return [token.content for token in self.backend.get_added_tokens_decoder().values() if token.special]

    def backend_with_special_tokens(self) -> tokenizers.Tokenizer:
        """A copy in which spelling a special token does produce its id."""
        return tokenizers.Tokenizer.from_str(self.backend.to_str())

    @cached_property
    def end_id(self) -> int:
        """The token that ends a document. A chat model's `eos_token` often ends a turn instead."""
        eos = self.named_tokens.get("eos_token", "")
        for token in END_OF_TEXT, "<|end_of_text|>", eos, "</s>", "<eos>":
            if (found := self.backend.token_to_id(token)) is not None:
                return int(found)
        raise UserError(
            "The tokenizer has no end-of-text token. Name one as eos_token in tokenizer_config.json."
        )

    @property
    def start_id(self) -> int:
        """What a document's first token is predicted from."""
        return self._prefix[0] if self._prefix else self.end_id

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        stops = {self.end_id, *self._eos_ids, *self._declared_stop_ids}
        if self.chat_template:
            stops.add(self.template.end_of_turn_id)
        return frozenset(stops)

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """The bytes of text that each id stands for; 0 for special tokens."""
        byte_level = "ByteLevel" in json.dumps(self._description["decoder"])
        sizes = np.zeros(len(self), dtype=np.int64)
        for token, index in self.backend.get_vocab().items():
            spelled = 1 if BYTE_TOKEN.fullmatch(token) else len(token.replace("▁", " ").encode())
            sizes[index] = len(token) if byte_level else spelled
        for index, added in self.backend.get_added_tokens_decoder().items():
            sizes[index] = 0 if added.special else len(added.content.encode())
        return sizes

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._description, self.named_tokens, self.chat_template, sorted(self.stop_ids))

    @cached_property
    def vocabulary_fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same, whichever version of the library wrote them."""
        return digest(self.backend.get_vocab())

    @property
    def _description(self) -> dict[str, Any]:
        return json.loads(self.backend.to_str())

    @cached_property
    def _prefix(self) -> list[int]:
        """The tokens that this tokenizer puts before every text."""
        encoding = self.backend.encode("a")
        is_special = encoding.special_tokens_mask
        return encoding.ids[: is_special.index(0)] if 0 in is_special else []


def _read_template(folder: Path, config: dict[str, Any]) -> str | None:
    """A model may have a second template for conversations with tools. The two become one."""
    stored = config.get("chat_template")
    templates = {"default": stored}
    if isinstance(stored, list):
        templates = {entry["name"]: entry["template"] for entry in stored}
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    for name, file in files.items():
        if (folder / file).exists():
            templates[name] = (folder / file).read_text(encoding="utf-8-sig")
    if not (templates.get("default") and templates.get("tool_use")):
        return templates.get("default")
    default, tool_use = (str(templates[name]).removesuffix("\n") for name in files)
    return f"{{% if tools %}}\n{tool_use}{{% else %}}\n{default}{{% endif %}}"
