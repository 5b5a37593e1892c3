"""Audio files as mono waveforms. This module needs the `speech` extra."""

from pathlib import Path

import numpy as np
import soundfile
import soxr

from lmexp.checks import UserError

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff")


def read_audio(file: Path, rate: int, max_seconds: float) -> np.ndarray:
    """(samples,) float32 at `rate`, the mean of the file's channels."""
    try:
        with soundfile.SoundFile(file) as sound:
            if (seconds := sound.frames / sound.samplerate) > max_seconds:
                raise UserError(
                    f"task.audio: {file} lasts {seconds:,.1f} s, but the models hear at most "
                    f"{max_seconds:,g} s. Cut it into shorter clips."
                )
            samples = sound.read(dtype="float32", always_2d=True).mean(1)
            samples = soxr.resample(samples, sound.samplerate, rate) if sound.samplerate != rate else samples
    except soundfile.LibsndfileError as error:
        raise UserError(
            f"task.audio: {file} cannot be read as audio ({error.error_string.rstrip('.')}). "
            "Convert it to WAV or FLAC."
        ) from None
    if not len(samples) or not np.isfinite(samples).all():
        fault = "samples that are not finite" if len(samples) else "no samples"
        raise UserError(f"task.audio: {file} holds {fault}. Export it again, or remove it.")
    return samples
