"""Small random speech models with their real processors, against transformers' own `generate`."""

import shutil
import sys

import pytest
import soundfile
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from lmexp.evaluation.drafts import speedup
from lmexp.inference import admission
from lmexp.inference.speech import pair as speech_pair
from lmexp.tasks.evaluate import draft as draft_task
from tests.speech_models import save_voxtral, save_whisper, write_clip

NEW_TOKENS = 12


@pytest.fixture(autouse=True)
def few_timings(monkeypatch):
    monkeypatch.setattr(speedup, "FEWEST_ROUNDS", 1)
    monkeypatch.setattr(speedup, "LONGEST_DRAFT", 3)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each target, and beside it a draft that lacks its last layer and its processor."""
    root = tmp_path_factory.mktemp("speech")
    torch.manual_seed(0)
    whisper = save_whisper(root / "whisper", sorted(ByteLevel.alphabet()))
    del whisper.model.decoder.layers[3:]
    whisper.config.decoder_layers = 3
    whisper.save_pretrained(root / "whisper-draft")
    voxtral = save_voxtral(root / "voxtral")
    del voxtral.model.language_model.layers[3:]
    voxtral.config.text_config.num_hidden_layers = 3
    voxtral.to(torch.bfloat16).save_pretrained(root / "voxtral-draft")
    return root


@pytest.fixture
def report(script, models, tmp_path):
    (tmp_path / "clips").mkdir()
    write_clip(tmp_path / "clips" / "a.wav", 2)

    def run(family, *arguments):
        pair = f"model.path={models / family}", f"task.draft={models / family}-draft"
        quick = "hardware=cpu", "task.timing_seconds=0", f"task.max_new_tokens={NEW_TOKENS}"
        return script("evaluate", "task=draft", *pair, *quick, "task.audio=clips", *arguments)

    return run


def whisper_transcript(name, processor_name, file, language):
    processor = transformers.AutoProcessor.from_pretrained(processor_name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    features = processor(soundfile.read(file)[0], sampling_rate=16000, return_tensors="pt").input_features
    [tokens] = model.generate(features, language=language, task="transcribe", max_new_tokens=NEW_TOKENS)
    return tokens.tolist(), processor.decode(tokens, skip_special_tokens=True)


def test_whisper_gives_the_transcripts_of_generate(report, models, tmp_path):
    write_clip(tmp_path / "clips" / "b.flac", 30, pitch=2000)
    run = report("whisper", "task.language=French", "task.draft_length=3")
    result, cases = run.result, run.result["cases"]
    assert [case["input"] for case in cases] == ["clips/a.wav", "clips/b.flac"]
    for case in cases:
        for role, name in (("target", "whisper"), ("draft", "whisper-draft")):
            expected = whisper_transcript(models / name, models / "whisper", case["input"], "fr")
            assert (case[role]["token_ids"], case[role]["text"]) == expected
    assert cases[0]["target"]["token_ids"] != cases[1]["target"]["token_ids"]
    assert result["speculation_exact"] and 0 < result["acceptance_rate"] < 1
    assert result["layers"] == {"target": 4, "draft": 3}
    assert result["word_error_rate"] > 0 and "word error rate" in run.out


def test_whisper_stops_at_its_last_position(report, models):
    result = report("whisper", f"task.draft={models / 'whisper'}", "task.max_new_tokens=500").result
    assert result["positions"] == 40 - 4 and result["word_error_rate"] == 0
    assert result["top1_agreement"] == result["acceptance_rate"] == 1


@pytest.mark.slow
def test_whisper_from_the_hub_gives_the_transcripts_of_generate(report):
    names = {"target": "openai/whisper-base", "draft": "openai/whisper-tiny"}
    [case] = report("whisper", f"model.path={names['target']}", f"task.draft={names['draft']}").result[
        "cases"
    ]
    for role, name in names.items():
        assert case[role]["text"] == whisper_transcript(name, name, case["input"], "en")[1]


def test_voxtral_gives_the_transcripts_and_the_agreement_of_transformers(report, models, tmp_path):
    write_clip(tmp_path / "clips" / "b.wav", 31, pitch=2000)
    result = report("voxtral", "task.language=de", "task.draft_length=3").result
    processor = transformers.AutoProcessor.from_pretrained(models / "voxtral")
    target, draft = (
        transformers.VoxtralForConditionalGeneration.from_pretrained(models / name, dtype=torch.float32)
        for name in ("voxtral", "voxtral-draft")
    )
    for case in result["cases"]:
        inputs = processor.apply_transcription_request(case["input"], "voxtral", language="de")
        start = inputs.input_ids.shape[1]
        whole, drafted = (each.generate(**inputs, max_new_tokens=NEW_TOKENS) for each in (target, draft))
        assert case["target"]["token_ids"] == whole[0, start:].tolist()
        assert case["draft"]["token_ids"] == drafted[0, start:].tolist()
        assert case["target"]["text"] == processor.tokenizer.decode(
            whole[0, start:], skip_special_tokens=True
        )
        choices = draft(whole, inputs.input_features).logits[0, start - 1 : -1].argmax(1)
        assert [each["agree"] for each in case["first_positions"]] == (choices == whole[0, start:]).tolist()
    assert start > admission.PREFILL_TOKENS  # so the second clip's audio was read in parts
    assert result["speculation_exact"] and 0 < result["acceptance_rate"] < 1
    assert result["layers"] == {"target": 4, "draft": 3}


@pytest.mark.parametrize(
    ("memory", "precision", "draft_type"),
    [(10**9, "auto", torch.float32), (10**5, "auto", torch.bfloat16), (10**5, "fp32", torch.float32)],
)
def test_models_keep_their_type_where_fp32_would_not_fit(memory, precision, draft_type, report, monkeypatch):
    types, assess = [], draft_task.assess

    def noting_types(pair, *arguments):
        types.extend([pair.target.model.dtype, pair.draft.model.dtype])
        return assess(pair, *arguments)

    monkeypatch.setattr(draft_task, "assess", noting_types)
    monkeypatch.setattr(speech_pair, "memory_bytes", lambda device: memory)
    assert (
        report("voxtral", f"hardware.precision={precision}", "task.max_new_tokens=2").result["positions"] == 2
    )
    assert types == [torch.float32, draft_type]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["whisper", "voxtral"])
def test_speech_on_a_gpu(family, report, models):
    assert report(family, "hardware=auto", f"task.draft={models / family}").result["identical_fraction"] == 1


@pytest.mark.parametrize(("family", "seconds", "limit"), [("whisper", 30.5, 30), ("voxtral", 61, 60)])
def test_long_audio_is_refused(family, seconds, limit, report, tmp_path):
    write_clip(tmp_path / "clips" / "long.wav", seconds)
    assert report(family).refused("long.wav", f"at most {limit} s", "Cut it")


@pytest.mark.parametrize(
    ("family", "argument", "words"),
    [
        ("whisper", "task.audio=null", ["Whisper model", "Add task.audio="]),
        ("whisper", "task.audio=nowhere", ["task.audio", "nowhere"]),
        ("whisper", "task.audio=notes.wav", ["notes.wav cannot be read as audio"]),
        ("whisper", "task.language=xx", ["task.language=xx", "en, fr"]),
        ("voxtral", "task.language=xx", ["task.language=xx", "two-letter"]),
        ("whisper", "task.draft={models}/voxtral", ["not a Whisper model"]),
        ("whisper", "model.path={models}/whisper-draft", ["has no processor"]),
    ],
)
def test_what_cannot_work_is_refused(family, argument, words, report, models, tmp_path):
    (tmp_path / "notes.wav").write_text("This is not audio.")
    run = report(family, argument.format(models=models))
    assert run.refused(*words) and not (run.folder / "config.yaml").exists()


def test_a_faulty_draft_is_refused(report, models, tmp_path):
    save_whisper(tmp_path / "other", sorted(ByteLevel.alphabet(), reverse=True))
    assert report("whisper", "task.draft=other").refused("gives other ids")
    shutil.copytree(models / "whisper-draft", "short")
    shutil.copy(models / "whisper" / "config.json", "short")
    assert report("whisper", "task.draft=short").refused("lacks model.decoder.layers.3")
    (tmp_path / "short" / "model.safetensors").write_bytes(b"cut")
    assert report("whisper", "task.draft=short").refused("model.safetensors is damaged")


@pytest.mark.parametrize(("family", "package"), [("whisper", "soxr"), ("voxtral", "mistral_common")])
def test_a_missing_extra_is_named(family, package, report, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    assert report(family).refused(package, "pip install", "[speech]")
