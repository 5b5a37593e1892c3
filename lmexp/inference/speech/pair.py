"""Opening a speech model and its draft."""

import copy
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors
import torch

from lmexp.checks import UserError, first_line, require_extra
from lmexp.inference.drafts import check_vocabularies
from lmexp.kernels.attention import avoid_cudnn_attention
from lmexp.models.bridge.lookup import SPEECH_TYPES
from lmexp.models.formats.adapter_base import base_folder
from lmexp.models.formats.locate import locate
from lmexp.models.formats.weights import weight_files
from lmexp.runtime.files import read_json
from lmexp.runtime.hardware import machine_memory_bytes
from lmexp.runtime.hub import download

if TYPE_CHECKING:
    from lmexp.inference.speech.decoders import SpeechDecoder, SpeechVocabulary

VOCABULARY_FILES = ("tokenizer.json", "tekken.json", "vocab.json")
EXTRACTOR_FILES = ("preprocessor_config.json", "processor_config.json")
PROCESSOR_FILES = (*VOCABULARY_FILES, *EXTRACTOR_FILES, "merges.txt", "added_tokens.json", "normalizer.json")
WEIGHT_SHARE = 0.7  # of the memory; the rest is for loading, activations and everything else


def speech_family(path: str) -> str | None:
    """One of SPEECH_TYPES, or None for another kind of model."""
    folder = base_folder(locate(path, weights=False), weights=False)
    family = read_json(folder / "config.json").get("model_type")
    return family if family in SPEECH_TYPES else None


def speech_folders(target: str, draft: str) -> tuple[str, list[Path]]:
    """The two models' family and folders, once it is clear that they can be opened."""
    family = speech_family(target)
    if family is None:
        raise UserError(f"task.audio needs a Whisper or Voxtral model, and {target} is neither.")
    if speech_family(draft) != family:
        raise UserError(f"The draft {draft} is not a {family.title()} model, as its target is.")
    require_extra("speech", "task.audio", "transformers", "soundfile", "soxr")
    if family == "voxtral":
        require_extra("speech", "task.audio", "mistral_common")
    return family, [_folder(target), _folder(draft)]


def load_speech_pair(
    family: str, folders: list[Path], language: str, device: torch.device, dtype: torch.dtype | None
) -> tuple["SpeechDecoder", "SpeechDecoder", "SpeechVocabulary"]:
    """A `dtype` of None keeps each checkpoint's own."""
    import transformers

    from lmexp.inference.speech.decoders import SpeechVocabulary, Voxtral, Whisper

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    target, draft = folders
    kind = Whisper if family == "whisper" else Voxtral
    if not (_holds(target, VOCABULARY_FILES) and _holds(target, EXTRACTOR_FILES)):
        raise UserError(f"{target} has no processor. Put it there with processor.save_pretrained().")
    processor = _opened(kind.processor_class, target)
    draft_processor = copy.copy(processor)
    if _holds(draft, VOCABULARY_FILES):
        ours, theirs = processor.tokenizer, _opened("AutoTokenizer", draft)
        added = {*ours.all_special_tokens, *theirs.all_special_tokens}
        check_vocabularies(ours.get_vocab(), theirs.get_vocab(), added, str(draft))
    if _holds(draft, EXTRACTOR_FILES):
        draft_processor.feature_extractor = _opened("WhisperFeatureExtractor", draft)

    decoders: list[SpeechDecoder] = []
    for folder, own, role in ((target, processor, "model"), (draft, draft_processor, "draft")):
        model = _model(kind.model_class, folder, dtype).to(device)
        rules = decoders[0].rules if decoders else model.generation_config
        decoders.append(decoder := kind(model, own, rules, language, role))
        embeddings = model.get_input_embeddings().num_embeddings
        if embeddings < decoder.ids or decoder.mel_bins != own.feature_extractor.feature_size:
            raise UserError(
                f"{folder} has {embeddings:,} ids and {decoder.mel_bins} mel bins, but its processor gives "
                f"{decoder.ids:,} and {own.feature_extractor.feature_size}. Use a {role} that matches it."
            )
    return decoders[0], decoders[1], SpeechVocabulary(processor.tokenizer, decoders[0].rules.eos_token_id)


def fits_in_fp32(folders: list[Path], device: torch.device) -> bool:
    numbers = 0
    for file in (file for folder in folders for file in weight_files(folder)):
        try:
            with safetensors.safe_open(file, "pt") as weights:
                names = weights.keys()
                numbers += sum(math.prod(weights.get_slice(name).get_shape()) for name in names)
        except safetensors.SafetensorError as error:
            raise UserError(f"{file} is damaged or cut off ({error}). Copy or download it again.") from None
    return 4 * numbers <= WEIGHT_SHARE * memory_bytes(device)


def memory_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else machine_memory_bytes()


def _folder(path: str) -> Path:
    if not Path(path).expanduser().is_dir():
        download(path, PROCESSOR_FILES)
    return locate(path)


def _holds(folder: Path, names: tuple[str, ...]) -> bool:
    return any((folder / name).exists() for name in names)


def _model(class_name: str, folder: Path, dtype: torch.dtype | None) -> Any:
    options = {"dtype": dtype or "auto", "use_safetensors": True, "ignore_mismatched_sizes": True}
    model, report = _opened(class_name, folder, output_loading_info=True, **options)
    # transformers fills such weights with random numbers.
    if faulty := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise UserError(
            f"{folder} lacks {faulty[0]}, or has it in another shape than config.json gives. Make them agree."
        )
    return model


def _opened(class_name: str, folder: Path, **options: Any) -> Any:
    import transformers

    avoid_cudnn_attention()
    try:
        return getattr(transformers, class_name).from_pretrained(folder, trust_remote_code=False, **options)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        reason = first_line(error)
        raise UserError(f"transformers cannot open {folder} ({reason}). Copy or download it again.") from None
