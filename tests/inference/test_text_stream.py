import random

import pytest
import tokenizers

from lmexp.data.tokenizer import Tokenizer
from lmexp.inference.text_stream import TextStream


def pieces(tokenizer, ids, prompt=(), stop=()):
    stream, shown = TextStream(tokenizer, prompt, stop), []
    for index, token in enumerate(ids):
        shown.append(stream.push([token], last=index == len(ids) - 1))
        if stream.stopped:
            break
    return shown


def test_characters_are_never_broken(tokenizer):
    text = "Ça va 🦊🦊 日本語 ok"
    shown = pieces(tokenizer, tokenizer.encode(text, add_special_tokens=False))
    assert "".join(shown) == text and "🦊" in shown


@pytest.mark.parametrize("seed", range(20))
def test_pieces_of_any_ids_join_to_their_decoding(seed, tokenizer):
    ids = random.Random(seed).choices(range(len(tokenizer)), k=60)
    assert "".join(pieces(tokenizer, ids)) == tokenizer.decode(ids)


def test_leading_spaces_survive_a_tokenizer_that_strips_them():
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({"</s>": 0, "▁a": 1, "▁b": 2, "c": 3}, unk_token="c")
    )
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.add_special_tokens(["</s>"])
    assert "".join(pieces(Tokenizer(backend, {}), [2, 3, 0, 1], prompt=[1])) == " bc a"


@pytest.mark.parametrize(
    ("text", "expected"),
    [("a ST b STOP c", "a ST b "), ("a SSTOP", "a S"), ("ends in STO", "ends in STO"), ("x é! STOP", "x ")],
)
def test_no_start_of_a_stop_string_is_shown(text, expected, tokenizer):
    assert (
        "".join(pieces(tokenizer, tokenizer.encode(text, add_special_tokens=False), stop=["STOP", "é!"]))
        == expected
    )


def test_a_prompt_that_ends_in_single_bytes_spoils_nothing():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.ByteFallback()
    stream = TextStream(backend, list("Hi 🦊\n".encode()), stop=[])
    assert "".join(stream.push([byte]) for byte in "\n🦊".encode()) == "\n🦊"
