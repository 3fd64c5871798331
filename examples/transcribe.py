"""Transcribes WAV files of any length, rate and number of channels with Whisper.

pip install 'ingot-compiler[transformers]' soundfile soxr
python examples/transcribe.py speech.wav [more.wav ...] [--model openai/whisper-small] [--language fr]
"""

import argparse
import sys
import time
from typing import Any

import numpy as np
import soundfile
import soxr
import torch
import transformers

import ingot

RATE = 16000  # of every Whisper


def read_sound(path: str) -> np.ndarray:
    """One channel of floats, at Whisper's rate."""
    try:
        with open(path, "rb") as file:
            channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except OSError as error:
        sys.exit(f"cannot read '{path}': {error.strerror}")
    except soundfile.LibsndfileError as error:
        sys.exit(f"cannot read '{path}' as sound: {error.error_string.rstrip('.')}; convert it to WAV")
    if not np.isfinite(channels).all():
        sys.exit(f"'{path}' has samples that are infinite or NaN; save it again")
    # Some programs save floats on the scale of 16-bit integers.
    sound = soxr.resample(channels.mean(1) / np.abs(channels).max(initial=1), rate, RATE)
    if not sound.any():  # Whisper would make words up
        sys.exit(f"'{path}' is empty or silent")
    return sound


def transcribe(module: Any, processor: Any, sound: np.ndarray, language: str | None) -> str:
    """Whisper hears 30 seconds at a time. Past that, its timestamps say where the next part starts."""
    is_long = len(sound) > processor.feature_extractor.n_samples
    inputs = processor(
        sound,
        sampling_rate=RATE,
        truncation=False,
        padding="longest" if is_long else "max_length",
        return_attention_mask=True,
        return_tensors="pt",
    )
    ids = module.generate(**inputs.to(module.dtype), language=language, return_timestamps=is_long)
    return processor.decode(ids[0], skip_special_tokens=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--model", default="openai/whisper-base", help="a name on Hugging Face, or a folder")
    parser.add_argument("--language", help="such as en or french; by default Whisper detects it")
    options = parser.parse_args()
    sounds = [read_sound(path) for path in options.files]  # a bad file should not cost a compile

    transformers.logging.set_verbosity_error()
    dtype = torch.float16 if torch.cuda.is_available() else torch.float32
    processor = transformers.WhisperProcessor.from_pretrained(options.model)
    module = transformers.WhisperForConditionalGeneration.from_pretrained(options.model, dtype=dtype)
    ingot.transformers.accelerate(module, batch=1)

    for path, sound in zip(options.files, sounds, strict=True):
        start = time.perf_counter()
        try:
            print(transcribe(module, processor, sound, options.language), flush=True)
        except ValueError as error:  # such as a language that the model lacks
            sys.exit(f"cannot transcribe '{path}': {error}")
        print(f"{path}: {len(sound) / RATE:.1f} s in {time.perf_counter() - start:.2f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
