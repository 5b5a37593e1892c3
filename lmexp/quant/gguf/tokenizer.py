"""A tokenizer as GGUF's metadata. llama.cpp splits text by rules that it knows by name, so others are refused."""

import json
from typing import Any

from lmexp.checks import UserError
from lmexp.data.tokenizer import BYTE_TOKEN, Tokenizer
from lmexp.tracking import console

_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A byte-level BPE's steps before merging, and whether a word of the vocabulary skips the merges.
BYTE_LEVEL_NAMES = {
    ("words", False): "gpt-2",
    ("digits", "words", False): "smollm",
    (_SPLIT.replace("DIGITS", r"\p{N}"), "bytes", False): "qwen2",
    ("NFC", _SPLIT.replace("DIGITS", r"\p{N}"), "bytes", False): "qwen2",
    (_SPLIT.replace("DIGITS", r"\p{N}{1,3}"), "bytes", True): "llama-bpe",
}
# A SentencePiece BPE's steps, and whether they put a space in front of the text.
SENTENCEPIECE_PREFIXES = {("prefix", "spaces", False): True, ("spaces", False): False}


def check_tokenizer(tokenizer: Tokenizer) -> None:
    description = json.loads(tokenizer.backend.to_str())
    model = description["model"]
    known = SENTENCEPIECE_PREFIXES if model.get("byte_fallback") else BYTE_LEVEL_NAMES
    if model["type"] != "BPE" or _steps(description) not in known or len(tokenizer.encode("")) > 1:
        raise UserError(
            "export=gguf: llama.cpp would tokenize differently from this model's tokenizer.json. lmexp exports "
            "the BPEs of GPT-2, SmolLM, Qwen2, Llama 3 and SentencePiece. Drop export=gguf."
        )


def add_tokenizer(writer: Any, tokenizer: Tokenizer, vocab_size: int) -> None:
    from gguf import TokenType

    backend, description = tokenizer.backend, json.loads(tokenizer.backend.to_str())
    merges, sentencepiece = description["model"]["merges"], description["model"]["byte_fallback"]
    # A padded vocabulary's spare rows need names too.
    tokens, types = [f"[PAD{index}]" for index in range(vocab_size)], [TokenType.UNUSED] * vocab_size
    for token, index in backend.get_vocab().items():
        is_byte = sentencepiece and BYTE_TOKEN.fullmatch(token) is not None
        tokens[index] = token
        types[index] = TokenType.BYTE if is_byte else TokenType.NORMAL
    for index, added in backend.get_added_tokens_decoder().items():
        types[index] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(types)

    if sentencepiece:  # llama.cpp merges into the piece of the highest score first
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(_adds_space(tokenizer, description))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(BYTE_LEVEL_NAMES[_steps(description)])
        writer.add_token_merges([" ".join(pair) for pair in merges])

    # The chat template spells these two by name.
    named = {name: backend.token_to_id(token) for name, token in tokenizer.named_tokens.items()}
    starts = bool(tokenizer.encode(""))
    writer.add_bos_token_id(tokenizer.start_id if starts else named.get("bos_token", tokenizer.start_id))
    eos_id = named.get("eos_token")
    _add_end_tokens(writer, tokenizer, tokenizer.end_id if eos_id is None else eos_id)
    writer.add_add_bos_token(bool(added_start(tokenizer)))
    writer.add_add_eos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _add_end_tokens(writer: Any, tokenizer: Tokenizer, eos_id: int) -> None:
    """GGUF has three keys for the tokens that end a generation: of a sequence, of a turn and of a message."""
    writer.add_eos_token_id(eos_id)
    others = sorted(tokenizer.stop_ids - {eos_id})
    if tokenizer.chat_template:
        end_of_turn = tokenizer.template.end_of_turn_id
        others = [index for index in others if index != end_of_turn]
        # A turn that ends with the eos token needs no key of its own, if another token is short of one.
        if end_of_turn != eos_id or len(others) < 2:
            others.insert(0, end_of_turn)
    for add, index in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(index)
    if left_out := others[2:]:
        names = ", ".join(str(tokenizer.backend.id_to_token(index)) for index in left_out)
        console.warn(
            f"A GGUF file names at most three end tokens, so llama.cpp may write on after {names}. "
            "Give llama-server --special, and send them as `stop`. The Modelfile lists them for Ollama."
        )


def added_start(tokenizer: Tokenizer) -> str:
    """What llama.cpp is to put before every prompt: the start token, unless the chat template does without it."""
    start = tokenizer.decode(tokenizer.encode(""), skip_special_tokens=False)
    return start if not tokenizer.chat_template or tokenizer.template.sample.startswith(start) else ""


def _adds_space(tokenizer: Tokenizer, description: dict[str, Any]) -> bool:
    """llama.cpp puts a space at the start and after every special token, or nowhere."""
    is_only_at_start = '"prepend_scheme": "first"' in json.dumps(description["pre_tokenizer"])
    if is_only_at_start and tokenizer.chat_template:
        console.warn(
            "This tokenizer puts a space before a text but none after a special token, which llama.cpp cannot do. "
            "The GGUF file adds none, so start a prompt with a space unless it starts with a special token."
        )
        return False
    return SENTENCEPIECE_PREFIXES[_steps(description)]


def _steps(description: dict[str, Any]) -> tuple[Any, ...]:
    steps = _names(description["normalizer"]) + _names(description["pre_tokenizer"])
    return *steps, bool(description["model"].get("ignore_merges"))


def _names(step: dict[str, Any] | None) -> list[str]:
    """What a normalizer or pre-tokenizer does. One with other settings keeps its type's name."""
    match step:
        case None:
            return []
        case {"type": "Sequence"}:
            return [
                name
                for part in step.get("normalizers") or step.get("pretokenizers", ())
                for name in _names(part)
            ]
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["words" if step["use_regex"] else "bytes"]
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [pattern]
        case {"type": "Prepend", "prepend": "▁"}:
            return ["prefix"]
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return ["spaces"]
        case {"type": "Metaspace", "replacement": "▁", "split": False}:
            return ["spaces"] if step["prepend_scheme"] == "never" else ["prefix", "spaces"]
    return [step["type"]]
