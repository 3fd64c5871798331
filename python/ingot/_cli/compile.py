"""`ingot compile`."""

import argparse
import importlib.util
import itertools
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .._compile import compile_with
from .._integrations.transformers import require_libraries
from .._runtime.errors import FileError
from .._runtime.files import check_source, suffix_of, write_file
from .._runtime.model import Model
from .arguments import add_compiling, add_json, add_repeated
from .outputs import MODELS, SOURCES, bytes_text, check_output, print_json, shown

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_SUFFIXES = (*MODELS, ".pt", ".pth", ".ckpt", ".bin", ".gguf", ".json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        help="a .onnx file, a .pt2 file from torch.export.save, or a Hugging Face model's name or folder",
    )
    parser.add_argument("-o", "--output", help="by default named after the source, with the suffix .ingot")
    add_compiling(parser)
    parser.add_argument("--device", help="the GPU to tune on, as cuda:N or hip:N")
    parser.add_argument("--no-weights", action="store_true", help="leave the weights out of the file")
    parser.add_argument(
        "--drop-wide-weights",
        action="store_true",
        help="keep only the narrow form of weights that are rounded",
    )
    add_repeated(
        parser,
        "--dim",
        pattern=r"(\w+)=(\d{1,18}):(\d{1,18})",
        form="NAME=MIN:MAX",
        help="bounds a dimension",
    )
    parser.add_argument(
        "--dump-passes", metavar="DIR", help="write the graph or the steps after each pass into this folder"
    )
    add_json(parser)


def _dumper(folder: Path) -> Callable[[str, str], None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # An earlier compile may have had other passes, under other numbers.
        for file in list(folder.iterdir()):
            if re.fullmatch(r"\d{2,3}-.*\.(graph|steps)\.txt", file.name):
                file.unlink()
    except OSError as error:
        raise FileError(
            f"cannot dump passes into '{folder}': {error.strerror}; name another folder"
        ) from error
    numbers = itertools.count()
    return lambda stage, text: write_file(folder / f"{next(numbers):02}-{stage}.txt", text.encode())


def _files_of(source: str) -> Iterator[str | Path]:
    yield source
    if suffix_of(source) == ".onnx" and importlib.util.find_spec("onnx"):
        from .._onnx.file import ModelFile

        yield from ModelFile(source).data_files()


def _is_pretrained(source: str) -> bool:
    """Whether it is a folder, or a name on Hugging Face. A model's file that is missing is neither."""
    if os.path.exists(source):
        return os.path.isdir(source)
    return bool(_HUB_NAME.fullmatch(source)) and suffix_of(source) not in _FILE_SUFFIXES


def _compile_pretrained(source: str, **options: Any) -> Model:
    require_libraries()
    from transformers.utils import logging

    from .._integrations.transformers.standalone import compile_model

    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    return compile_model(source, check=True, **options)


def run(options: argparse.Namespace) -> None:
    source, is_pretrained = options.source, _is_pretrained(options.source)
    if is_pretrained:
        output = options.output or os.path.basename(os.path.abspath(source)) + ".ingot"
        check_output(
            output,
            "-o",
            (x for x in Path(source).glob("*") if suffix_of(x) != ".ingot"),
            (*SOURCES, ".safetensors"),
        )
    else:
        output = options.output or os.path.splitext(source)[0] + ".ingot"
        check_source(source)
        check_output(output, "-o", _files_of(source), SOURCES)
    start = time.perf_counter()
    model = (_compile_pretrained if is_pretrained else compile_with)(
        source,
        dims={name: (int(low), int(high)) for name, low, high in options.dim} or None,
        target=options.target,
        precision=options.precision,
        device=options.device,
        keep_fp32=options.keep_fp32,
        remove_padding=options.remove_padding,
        calibration=options.calibration,
        weight_precision=options.weight_precision,
        keep_16bit=options.keep_16bit,
        drop_wide_weights=options.drop_wide_weights,
        dump=_dumper(Path(options.dump_passes)) if options.dump_passes else None,
    )
    model.save(output, weights=not options.no_weights)
    size, seconds = os.path.getsize(output), time.perf_counter() - start
    if options.json:
        launches = len(model.kernels)
        print_json(
            {"file": output, "target": model.target, "bytes": size, "launches": launches, "seconds": seconds}
        )
    else:
        print(f"wrote {shown(output)} for {model.target}: {bytes_text(size)}, in {seconds:.1f} s")
