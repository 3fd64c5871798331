"""The buffers that `forward` writes, which become the compiled model's state."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from .._runtime.errors import CompileError

_TRAINING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def written_buffers(program: ExportedProgram) -> dict[str, str]:
    """Of a lowered program, by name: the node that has each one's next value."""
    specs = program.graph_signature.output_specs
    return {str(spec.target): spec.arg.name for spec in specs if spec.kind == OutputKind.BUFFER_MUTATION}


def user_outputs(program: ExportedProgram, results: Any) -> list[Any]:
    """Of all that the program's graph returns, what the module does."""
    specs = program.graph_signature.output_specs
    return [x for spec, x in zip(specs, results, strict=True) if spec.kind == OutputKind.USER_OUTPUT]


def held_tensors(program: ExportedProgram) -> dict[str, Any]:
    return {**program.constants, **program.state_dict}


def _refuse(names: list[str], reason: str) -> None:
    if names:
        raise CompileError(
            f"the model changes {names[:3]}{' and more' if len(names) > 3 else ''} in place, {reason}"
        )


def refuse_shared_writes(program: ExportedProgram, written: list[str]) -> None:
    """Before decomposing, which fails on them without saying why."""
    held = {name: x for name, x in held_tensors(program).items() if isinstance(x, torch.Tensor)}
    places = {name: x.untyped_storage().data_ptr() for name, x in held.items()} if written else {}
    _refuse(
        [name for name in written if places.get(name) and list(places.values()).count(places[name]) > 1],
        "but another of its tensors shares that memory; give each buffer its own, and one name",
    )


def refuse_other_writes(program: ExportedProgram) -> None:
    allowed = OutputKind.USER_OUTPUT, OutputKind.BUFFER_MUTATION
    _refuse(
        [
            spec.target or spec.kind.name
            for spec in program.graph_signature.output_specs
            if spec.kind not in allowed
        ],
        "but a compiled model never writes to its inputs or parameters; work on a clone, or keep the value "
        "in a buffer",
    )
    _refuse(
        [name for name in written_buffers(program) if name.endswith(_TRAINING_STATISTICS)],
        "as it does in training; call .eval() on the module",
    )


@contextlib.contextmanager
def buffers_restored(module: torch.nn.Module, program: ExportedProgram) -> Iterator[None]:
    """Undoes what calls inside do to the state, whether they write it or replace it."""
    saved = [(name, x := module.get_buffer(name), x.clone()) for name in written_buffers(program)]
    try:
        yield
    finally:
        for name, buffer, value in saved:
            owner, _, own_name = name.rpartition(".")
            module.get_submodule(owner)._buffers[own_name] = buffer.copy_(value)
