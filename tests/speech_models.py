"""Small random speech models with their real processors, and a clip for them to hear."""

import base64
import json

import numpy as np
import soundfile
import torch
import transformers
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

WHISPER_SPECIALS = ["endoftext", "startoftranscript", "en", "fr", "transcribe", "startofprev", "notimestamps"]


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
