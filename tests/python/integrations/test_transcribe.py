"""examples/transcribe.py, on WAV files as people save them."""

import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples/transcribe.py"))
FORMS = [
    ("PCM_U8", 44100, 1),
    ("PCM_16", 44100, 2),
    ("PCM_24", 48000, 2),
    ("PCM_32", 16000, 6),
    ("FLOAT", 48000, 2),
    ("DOUBLE", 22050, 1),
]


def tone(rate, hertz=440):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(rate) / rate)


@pytest.mark.parametrize(("subtype", "rate", "channels"), [*FORMS, ("ULAW", 8000, 1)])
def test_every_form_gives_the_same_sound(subtype, rate, channels, tmp_path):
    samples = tone(rate) + (tone(rate, 10000) if rate > 20000 else 0)  # which must not fold down to 6 kHz
    soundfile.write(tmp_path / "a.wav", np.stack([samples] * channels, 1), rate, subtype)
    sound = EXAMPLE["read_sound"](tmp_path / "a.wav")
    np.testing.assert_allclose(sound[200:-200], tone(16000)[200:-200], atol=0.02)


def test_floats_on_the_scale_of_integers_are_scaled_down(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(16000) * 32768, 16000, "FLOAT")
    assert np.abs(EXAMPLE["read_sound"](tmp_path / "a.wav")).max() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "No such file"),
        (b"not a sound", "convert it to WAV"),
        (np.zeros(0), "empty or silent"),
        (np.zeros(999), "empty or silent"),
        (np.full(999, np.nan), "NaN"),
    ],
)
def test_a_file_without_speech_gets_a_message(contents, message, tmp_path):
    if isinstance(contents, bytes):
        (tmp_path / "a.wav").write_bytes(contents)
    elif contents is not None:
        soundfile.write(tmp_path / "a.wav", contents, 44100, "FLOAT")
    with pytest.raises(SystemExit, match=message):
        EXAMPLE["read_sound"](tmp_path / "a.wav")


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng, to make speech")
def test_speech_becomes_its_text(tmp_path, monkeypatch, capsys):
    def spoken(text):
        subprocess.run(
            ["espeak-ng", "-v", "en-us", "-s", "140", "-w", tmp_path / "said.wav", text], check=True
        )
        return soundfile.read(tmp_path / "said.wav")

    first, last = "This is the first part of the story.", "Thank you very much for listening."
    (opening, rate), (ending, _) = spoken(first), spoken(last)
    files = [tmp_path / f"{subtype}.wav" for subtype, _, _ in FORMS] + [tmp_path / "long.wav"]
    for path, (subtype, new_rate, channels) in zip(files, FORMS, strict=False):
        samples = soxr.resample(opening, rate, new_rate) * 0.8
        soundfile.write(path, np.stack([samples] * channels, 1), new_rate, subtype)
    middle, _ = spoken(" ".join(f"We are now on page number {n} of the book." for n in range(1, 11)))
    assert len(middle) > 30 * rate
    soundfile.write(files[-1], np.concatenate([opening, middle, ending]), rate)
    monkeypatch.setattr("sys.argv", ["transcribe.py", *map(str, files), "--model", "openai/whisper-tiny"])
    EXAMPLE["main"]()
    *short, long = capsys.readouterr().out.splitlines()
    monkeypatch.setattr("ingot.transformers.accelerate", lambda module, batch: module)
    EXAMPLE["main"]()
    assert capsys.readouterr().out.splitlines() == [*short, long]
    assert short == [first] * len(FORMS)
    assert long.startswith(first) and long.endswith(last) and long.count("the book") == 10
