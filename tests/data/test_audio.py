import numpy as np
import pytest
import soundfile

from lmexp.checks import UserError
from lmexp.data.readers.audio import read_audio


def tone(rate):
    return np.sin(2 * np.pi * 440 * np.arange(rate) / rate)


@pytest.mark.parametrize(
    ("name", "rate", "levels"),
    [("a.wav", 8000, [0.4]), ("b.flac", 16000, [0.0, 0.8]), ("c é.wav", 44100, [0.6, 0.2])],
)
def test_any_rate_and_channels_give_the_same_waveform(name, rate, levels, tmp_path):
    soundfile.write(tmp_path / name, np.outer(tone(rate), levels), rate)
    samples = read_audio(tmp_path / name, 16000, max_seconds=1)
    assert samples.shape == (16000,) and samples.dtype == np.float32
    np.testing.assert_allclose(samples[200:-200], 0.4 * tone(16000)[200:-200], atol=1e-3)


def test_faulty_files_are_refused_by_name(tmp_path):
    (tmp_path / "text.wav").write_text("This is not audio.")
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 8000)
    soundfile.write(tmp_path / "nan.wav", np.full(9, np.nan), 8000, subtype="FLOAT")
    soundfile.write(tmp_path / "long.wav", np.zeros(20000), 8000)
    soundfile.write(tmp_path / "cut.flac", np.random.default_rng(0).uniform(-1, 1, 16000), 8000)
    (tmp_path / "cut.flac").write_bytes((tmp_path / "cut.flac").read_bytes()[:9000])
    for name, fault in {
        "text.wav": "cannot be read as audio",
        "empty.wav": "holds no samples",
        "nan.wav": "holds samples that are not finite",
        "long.wav": "lasts 2.5 s, but the models hear at most 2 s",
        "cut.flac": "cannot be read as audio",
    }.items():
        with pytest.raises(UserError, match=f"{name} {fault}"):
            read_audio(tmp_path / name, 16000, max_seconds=2)
