"""Models of Hugging Face's transformers."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from ._integrations.transformers import require_libraries
from ._runtime import generation as _generation
from ._runtime.calibration import batches_of
from ._runtime.errors import CompileError
from ._runtime.model import Model

__all__ = ["accelerate", "compile"]

_Module = TypeVar("_Module")
_Range = int | tuple[int, int]


def _with_calibration(options: dict[str, Any]) -> dict[str, Any]:
    """Each form of call is calibrated anew, so the batches are kept."""
    if options["calibration"] is not None:
        batches = options["calibration"] = list(batches_of(options["calibration"]))
        if not all(isinstance(batch, Mapping) for batch in batches):
            raise CompileError("each batch of calibration must be a dict of arguments, as a tokenizer gives")
    return options


def accelerate(
    module: _Module,
    batch: _Range | None = None,
    tokens: _Range | None = None,
    *,
    dims: Mapping[str, _Range] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    target: str | None = None,
    precision: str | None = None,
    device: Any = None,
    keep_fp32: Sequence[str] = (),
    remove_padding: bool = False,
    calibration: Iterable[Mapping[str, Any]] | None = None,
    weight_precision: str | None = None,
    keep_16bit: Sequence[str] = (),
    check: bool = True,
) -> _Module:
    """Compiles a model in place, and returns it. It may be inside a wrapper such as a SentenceTransformer.

    Args:
        batch: The inclusive range of the batch, or its upper end. By default up to 8.
        tokens: The same for the length of the text. By default up to 2048, and never past the model's
            positions. In generation it counts prompt and answer together.
        dims: Ranges of other dimensions, such as `height`, `width` or `samples`.
        kwargs: The arguments of a usual call, to compile for at once. By default they are guessed.
        calibration: The arguments of a few calls on real inputs, as a tokenizer or processor gives them.
        The others are as for `ingot.compile`.
    """
    options = _with_calibration(dict(locals()))
    require_libraries()
    from ._integrations.transformers.accelerated import accelerate_all

    accelerate_all(**options)
    return module


def compile(
    module_or_name: Any,
    batch: _Range | None = None,
    tokens: _Range | None = None,
    *,
    tokenizer: Any = None,
    dims: Mapping[str, _Range] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    target: str | None = None,
    precision: str | None = None,
    device: Any = None,
    keep_fp32: Sequence[str] = (),
    remove_padding: bool = False,
    calibration: Iterable[Mapping[str, Any]] | None = None,
    weight_precision: str | None = None,
    keep_16bit: Sequence[str] = (),
    drop_wide_weights: bool = False,
    check: bool = True,
) -> Model:
    """Compiles a model, its name on Hugging Face or its folder into an `ingot.Model`, to call or save.

    Args:
        tokenizer: A tokenizer, or its name or folder, to store with the model. By default the model's own.
        drop_wide_weights: As for `ingot.compile`.
        The others are as for `accelerate`.
    """
    options = _with_calibration(dict(locals()))
    require_libraries()
    from ._integrations.transformers.standalone import compile_model

    source = options.pop("module_or_name")
    return compile_model(os.fspath(source) if isinstance(source, os.PathLike) else source, **options)


def _shell_of(model: Model) -> Any:
    from ._integrations.transformers.loop import shell_of

    return shell_of(model)


_generation.shell_of = _shell_of
