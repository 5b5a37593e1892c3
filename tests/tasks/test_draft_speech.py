"""Small random speech models with their real processors, against transformers' own `generate`."""

import base64
import json
import shutil
import sys

import numpy as np
import pytest
import soundfile
import torch
import transformers
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from tokenizers.pre_tokenizers import ByteLevel

from lmexp.evaluation import speedup
from lmexp.inference import engine, speech_pair
from lmexp.tasks import draft as draft_task

NEW_TOKENS = 12
WHISPER_SPECIALS = ["endoftext", "startoftranscript", "en", "fr", "transcribe", "startofprev", "notimestamps"]


@pytest.fixture(autouse=True)
def few_timings(monkeypatch):
    monkeypatch.setattr(speedup, "FEWEST_ROUNDS", 1)
    monkeypatch.setattr(speedup, "LONGEST_DRAFT", 3)


def write_clip(path, seconds, pitch=300):
    times = np.arange(int(16000 * seconds)) / 16000
    soundfile.write(path, 0.5 * np.sin(2 * np.pi * pitch * times * (1 + times % 1)), 16000)
    return path


def save_whisper(folder, alphabet):
    specials = [f"<|{name}|>" for name in WHISPER_SPECIALS]
    vocabulary = {token: index for index, token in enumerate([*alphabet, *specials])}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[], extra_special_tokens=specials[1:])
    transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), tokenizer).save_pretrained(folder)
    ids = {"eos_token_id": 256, "pad_token_id": 256, "bos_token_id": 256, "decoder_start_token_id": 257}
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 32}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig(
        vocab_size=263,
        d_model=32,
        init_std=0.3,
        max_target_positions=40,
        **ids,
        **sizes | {"decoder_layers": 4},
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **ids,
        is_multilingual=True,
        lang_to_id={"<|en|>": 258, "<|fr|>": 259},
        task_to_id={"transcribe": 260},
        no_timestamps_token_id=262,
        suppress_tokens=[*range(0, 256, 2), *range(256, 263)],
        begin_suppress_tokens=list(range(9, 256)),
    )
    model.save_pretrained(folder)
    return model


def save_voxtral(folder):
    named = {token["rank"]: token["token_str"].value for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS}
    named |= {24: "[AUDIO]", 25: "[BEGIN_AUDIO]", 34: "[TRANSCRIBE]"}
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 296, "default_num_special_tokens": 40}
    spectrogram = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
    tekken = {
        "config": {"pattern": r"\s?\S+|\s+", "version": "v7", **sizes},
        "vocab": [
            {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
            for byte in range(256)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": named.get(rank, f"<SPECIAL_{rank}>"), "is_control": True}
            for rank in range(40)
        ],
        "audio": {
            "sampling_rate": 16000,
            "frame_rate": 12.5,
            "chunk_length_s": 30.0,
            "audio_encoding_config": spectrogram,
        },
    }
    shared = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 1, "initializer_range": 0.3}
    text = {"vocab_size": 296, "num_hidden_layers": 4, "num_key_value_heads": 1, "head_dim": 16}
    config = transformers.VoxtralConfig(
        audio_config=shared | {"num_hidden_layers": 1},
        text_config=shared | text | {"max_position_embeddings": 1000},
        audio_token_id=24,
    )
    model = transformers.VoxtralForConditionalGeneration(config)
    with torch.no_grad():
        for param in model.model.multi_modal_projector.parameters():
            param.normal_(std=0.3)
    model.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(feature_size=128).save_pretrained(folder)
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return model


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
    assert start > engine.PREFILL_TOKENS  # so the second clip's audio was read in parts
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
