"""Whisper and Voxtral, from transformers, as decoders. This module needs the `speech` extra."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from lmexp.checks import UserError, listed
from lmexp.inference.decoder import Decoder

WINDOW_SECONDS = 30  # both encoders take audio padded to this length


class SpeechVocabulary:
    def __init__(self, tokenizer: Any, end_ids: int | list[int] | None) -> None:
        self.tokenizer = tokenizer
        self.stop_ids = frozenset(listed(end_ids) or [tokenizer.eos_token_id])

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.tokenizer.decode(
            list(ids), skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )


@dataclass
class SpeechCache:
    heard: Any  # what the model made of the audio
    prompt_length: int
    states: Any = None  # transformers' own cache
    length: int = 0

    def crop(self, length: int) -> None:
        if length < self.length:
            self.states.crop(length - self.length)
            self.length = length


class SpeechDecoder(Decoder):
    """`rules` is the target's generation config, which a draft follows too."""

    model_class: ClassVar[str]
    processor_class: ClassVar[str]
    max_seconds: float
    mel_bins: int

    def __init__(self, model: Any, processor: Any, rules: Any, language: str, role: str) -> None:
        super().__init__()
        self.model, self.processor, self.rules, self.language = model, processor, rules, language
        self.role, self.device = role, model.device
        self.sample_rate: int = processor.feature_extractor.sampling_rate
        self.ids = len(processor.tokenizer)

    @abstractmethod
    def prompt(self, audio: np.ndarray) -> list[int]:
        """The tokens that ask for a transcript."""

    @abstractmethod
    def _continue(self, tokens: Tensor, cache: SpeechCache, wanted: int) -> tuple[Tensor, Any]:
        """(wanted, vocabulary) logits for (1, count) tokens, and transformers' cache."""

    def _logits(self, tokens: Sequence[list[int]], caches: Sequence[Any], wanted: Sequence[int]) -> Tensor:
        parts = []
        for ids, cache, count in zip(tokens, caches, wanted, strict=True):
            logits, cache.states = self._continue(torch.tensor([ids], device=self.device), cache, count)
            cache.length += len(ids)
            parts.append(logits[:, : self.ids])
        return torch.cat(parts)


class Whisper(SpeechDecoder):
    """An encoder hears the audio once, and the decoder attends to it at every step."""

    model_class, processor_class = "WhisperForConditionalGeneration", "WhisperProcessor"
    max_seconds = WINDOW_SECONDS

    def __init__(self, model: Any, processor: Any, rules: Any, language: str, role: str) -> None:
        super().__init__(model, processor, rules, language, role)
        self.context, self.layers = model.config.max_target_positions, model.config.decoder_layers
        self.mel_bins = model.config.num_mel_bins
        self.never, self.not_first = (
            torch.tensor(ids or [], dtype=torch.long, device=self.device)
            for ids in (rules.suppress_tokens, rules.begin_suppress_tokens)
        )

    def prompt(self, audio: np.ndarray) -> list[int]:
        rules, code = self.rules, TO_LANGUAGE_CODE.get(self.language.lower(), self.language.lower())
        if not hasattr(rules, "no_timestamps_token_id"):
            raise UserError("The target's generation_config.json lacks Whisper's prompt ids. Restore it.")
        if not getattr(rules, "is_multilingual", False):
            if code != "en":
                raise UserError(f"task.language={self.language}: this Whisper knows English only.")
            return [rules.decoder_start_token_id, rules.no_timestamps_token_id]
        if f"<|{code}|>" not in rules.lang_to_id:
            known = ", ".join(token.strip("<|>") for token in rules.lang_to_id)
            raise UserError(f"task.language={self.language} is not one of this Whisper's: {known}.")
        asked = rules.lang_to_id[f"<|{code}|>"], rules.task_to_id["transcribe"]
        return [rules.decoder_start_token_id, *asked, rules.no_timestamps_token_id]

    def new_cache(self, prompt: Sequence[int], audio: np.ndarray | None, capacity: int) -> SpeechCache:
        inputs = self.processor.feature_extractor(audio, sampling_rate=self.sample_rate, return_tensors="pt")
        features = inputs["input_features"].to(self.device, self.model.dtype)
        return SpeechCache(self.model.model.encoder(features), len(prompt))

    def _continue(self, tokens: Tensor, cache: SpeechCache, wanted: int) -> tuple[Tensor, Any]:
        output = self.model(
            encoder_outputs=cache.heard, decoder_input_ids=tokens, cache=cache.states, use_cache=True
        )
        logits = output.logits[0].index_fill_(1, self.never, -math.inf)
        if 0 <= (first := cache.prompt_length - 1 - cache.length) < len(logits):
            logits[first].index_fill_(0, self.not_first, -math.inf)
        return logits[-wanted:], output.cache


class Voxtral(SpeechDecoder):
    """A decoder-only model. The audio's embeddings take the place of placeholders in the prompt."""

    model_class, processor_class = "VoxtralForConditionalGeneration", "VoxtralProcessor"

    def __init__(self, model: Any, processor: Any, rules: Any, language: str, role: str) -> None:
        super().__init__(model, processor, rules, language, role)
        text, audio = model.config.text_config, model.config.audio_config
        self.context, self.layers = text.max_position_embeddings, text.num_hidden_layers
        self.mel_bins = audio.num_mel_bins
        window_tokens = audio.max_source_positions * audio.hidden_size // audio.intermediate_size
        self.max_seconds = (self.context - 1) // window_tokens * WINDOW_SECONDS

    def prompt(self, audio: np.ndarray) -> list[int]:
        return self._inputs(audio)["input_ids"][0].tolist()

    def new_cache(self, prompt: Sequence[int], audio: np.ndarray | None, capacity: int) -> SpeechCache:
        ids = torch.tensor(prompt, device=self.device)
        heard = self.model.get_audio_features(self._inputs(audio)["input_features"], return_dict=True)
        embedded = self.model.get_input_embeddings()(ids)
        embedded[ids == self.processor.audio_token_id] = heard.pooler_output.to(embedded.dtype)
        return SpeechCache(embedded, len(prompt))

    def _continue(self, tokens: Tensor, cache: SpeechCache, wanted: int) -> tuple[Tensor, Any]:
        embedded = self.model.get_input_embeddings()(tokens)
        of_prompt = cache.heard[cache.length : cache.length + tokens.shape[1]]
        embedded[0, : len(of_prompt)] = of_prompt
        output = self.model(inputs_embeds=embedded, cache=cache.states, use_cache=True, logits_to_keep=wanted)
        return output.logits[0], output.cache

    def _inputs(self, audio: np.ndarray | None) -> Any:
        try:
            return self.processor.apply_transcription_request(
                audio, "voxtral", language=self.language, sampling_rate=self.sample_rate, format="wav"
            )
        except ValidationError:
            raise UserError(f"task.language={self.language} is not a two-letter code such as en.") from None
