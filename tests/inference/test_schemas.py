"""Answers under a JSON Schema, judged by jsonschema."""

import json
import random

import jsonschema
import pytest

from lmexp import InferenceEngine, quantize_model
from lmexp.checks import UserError
from lmexp.inference.reasoning import ReasoningFilter
from lmexp.inference.requests import Request, acceptance_rate
from lmexp.inference.sampling import Sampling
from tests.samples import TICKET, WORD, small_model, with_tags
from tests.servers import HI, reciting

SCHEMAS = [
    TICKET,
    {"type": "integer", "minimum": -12, "maximum": 130, "multipleOf": 3},
    {"type": "string", "pattern": "^[A-C]{2}-[0-9]$"},
    {"anyOf": [{"type": "null"}, {"type": "array", "prefixItems": [{"const": 1}, WORD], "items": False}]},
    {
        "$defs": {"word": WORD},
        "type": "array",
        "items": {"$ref": "#/$defs/word"},
        "minItems": 1,
        "maxItems": 3,
    },
    {"type": "string", "format": "date"},
]


@pytest.mark.parametrize("kind", ["llama", "xonelm", "drafted", "int4"])
def test_every_finished_answer_of_random_weights_is_valid(kind, tokenizer):
    model = small_model("xonelm" if kind == "xonelm" else "llama", len(tokenizer), dim=64)
    model = quantize_model(model, "int4_rtn") if kind == "int4" else model
    draft = small_model("llama", len(tokenizer)) if kind == "drafted" else None
    engine, schemas = InferenceEngine(model, tokenizer, draft=draft), SCHEMAS * 6
    grammars = [engine.grammar_for(schema) for schema in SCHEMAS] * 6
    requests = [
        Request([seed + 1], 400, Sampling(2 * (seed % 4), 1, 50 * (seed % 5)), seed, grammar=grammar)
        for seed, grammar in enumerate(grammars)
    ]
    generations = engine.complete(requests)
    for schema, generation in zip(schemas, generations, strict=True):
        assert generation.finish_reason == "stop", generation.text
        jsonschema.validate(json.loads(generation.text), schema)
    assert len({each.text for each in generations}) > 20
    if draft:
        assert 0 < acceptance_rate(generations) < 1
        assert generations[::4] == InferenceEngine(model, tokenizer).complete(
            requests[::4]
        )  # the greedy ones


def test_a_stream_under_a_schema_is_the_whole_answer(tokenizer):
    chat = tokenizer.for_chat()
    engine = InferenceEngine(small_model("llama", len(chat)), chat)
    whole = engine.chat(HI, 400, schema=TICKET, seed=1)
    jsonschema.validate(json.loads(whole), TICKET)
    assert "".join(engine.chat(HI, 400, stream=True, schema=TICKET, seed=1)) == whole


@pytest.mark.parametrize("options", [{}, {"separators": (",", ":")}, {"indent": 4}], ids=str)
def test_a_model_keeps_the_spacing_that_it_has_learned(options, tokenizer):
    text = json.dumps({"kind": "Köln €", "tags": ["a", "b"]}, ensure_ascii=False, **options)
    engine = reciting(small_model("llama", len(tokenizer)), tokenizer, text)
    assert engine.generate("a", 200, 0, schema=TICKET) == text


@pytest.mark.parametrize("tags", [None, "added", "special"])
@pytest.mark.parametrize("is_opened", [False, True])
def test_the_schema_holds_after_the_reasoning(tags, is_opened, tokenizer):
    own = with_tags(tokenizer, tags)
    said = ("" if is_opened else "<think>\n") + "Not {7}.\n</think>\n\nno"
    engine = reciting(small_model("llama", len(own)), own, said)
    prompt = own.backend_with_special_tokens().encode("a<think>\n" if is_opened else "a").ids
    grammar = engine.grammar_for({"const": 12})
    [generation] = engine.complete([Request(prompt, 60, Sampling(0), grammar=grammar)])
    assert generation.text == said.replace("no", "12")
    if not is_opened:
        assert engine.generate("a", 60, 0, schema={"const": 12}) == "12"


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"properties": {"a": {"if": {"type": "null"}}}, "x-guidance": {"lenient": True}}, '"if"'),
        ({"type": "string", "pattern": "(?=a)"}, "look-ahead"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"const": {1}}, "not JSON"),
        ("ticket.json", "should be a JSON Schema"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_name(schema, words, tokenizer):
    with pytest.raises(UserError, match=words):
        InferenceEngine(small_model("llama", len(tokenizer)), tokenizer).generate("a", schema=schema)


@pytest.mark.parametrize(
    ("said", "is_open", "expected"),
    [
        ("\n<think>\nA < b.\n\nSo.\n</think>\n\n Yes </think>\n", False, ("A < b.\n\nSo.", "Yes </think>\n")),
        ("Hm </thing></think>Yes", True, ("Hm </thing>", "Yes")),
        ("<think>Cut off </thi", False, ("Cut off </thi", "")),
        (" <thin", False, ("", " <thin")),
        (" Say <think>a</think>", False, ("", " Say <think>a</think>")),
    ],
)
def test_reasoning_is_split_off_however_the_text_is_cut(said, is_open, expected):
    for seed in range(20):
        edges = sorted(random.Random(seed).choices(range(len(said)), k=seed))
        splitter, pieces = ReasoningFilter(is_open), zip([0, *edges], [*edges, None], strict=True)
        parts = [splitter.push(said[start:end], last=end is None) for start, end in pieces]
        assert tuple(map("".join, zip(*parts, strict=True))) == expected
