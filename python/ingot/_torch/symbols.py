"""Makes the symbol that stands for a dynamic size behave as the integer would, or leave a record."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .._runtime.errors import CompileError
from . import patches

_TORCH = f"{Path(torch.__file__).parent}/"
_RELATIONS = {"eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le, "gt": sympy.Gt, "ge": sympy.Ge}


def is_in_torch(file: str) -> bool:
    """PyTorch's layers count as models."""
    return file.startswith(_TORCH) and not file.startswith(f"{_TORCH}nn/modules/")


def _is_called_by_model() -> bool:
    """Whether the replacement that asks was called by the code being traced, and not by the tracer."""
    file = sys._getframe(3).f_code.co_filename
    return not is_in_torch(file) and file != __file__ and get_proxy_mode() is not None


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, (torch.SymInt, torch.SymBool)) else sympy.sympify(size)


@dataclasses.dataclass
class Comparison:
    """One that PyTorch settled at once, as it does `n > 0`: it takes every size to be positive."""

    relation: Any
    operands: tuple[Any, Any]
    holds: bool

    def condition(self) -> Any:
        """What it asks of sizes that may be 0. It is a constant if it holds of those too."""
        sides = list(map(_expression, self.operands))
        symbols = {
            x: sympy.Symbol(x.name, integer=True, nonnegative=True) for y in sides for x in y.free_symbols
        }
        condition = self.relation(*(side.xreplace(symbols) for side in sides))
        return condition if self.holds else ~condition


class _Text(str):
    """A symbol's name, where the module would have the size's digits. It may be printed, but not examined."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise CompileError(
            "the model examines the text of a dynamic size, as in str(n) == '4'; compare the number itself, "
            "or make that dimension static"
        )

    __eq__ = __ne__ = __lt__ = __gt__ = __hash__ = __len__ = __iter__ = __getitem__ = __contains__ = _refuse
    startswith = endswith = isdigit = _refuse

    def __str__(self) -> str:
        return self


def _isinstance(value: Any, kinds: Any) -> bool:
    plain = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(value), value)
    return isinstance(value, kinds) or isinstance(plain, kinds)


def _len(value: Any) -> Any:
    """Python's own must return an int, which would make the size static."""
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)


@contextlib.contextmanager
def sizes_as_integers(namespaces: Iterable[dict[str, Any]]) -> Iterator[list[Comparison]]:
    """`namespaces` are the globals of the model's code. PyTorch's own must still see the symbols."""
    found: list[Comparison] = []

    def record(relation: Any, a: Any, b: Any, holds: Any) -> None:
        is_settled = isinstance(b, (int, torch.SymInt)) and not _expression(holds).free_symbols
        if is_settled and all(isinstance(x, int) or x.node.has_hint() for x in (a, b)):
            found.append(Comparison(relation, (a, int(b) if isinstance(b, bool) else b), bool(holds)))

    def compare(relation: Any, original: Any, a: torch.SymInt, b: Any) -> Any:
        result = original(a, b)
        if result is not NotImplemented and _is_called_by_model():
            record(relation, a, b, result)
        return result

    def choose(relation: Any, original: Any, a: torch.SymInt, b: Any) -> Any:
        result = original(a, b)
        if get_proxy_mode() is not None and isinstance(b, (int, torch.SymInt)):
            for chosen, other in ((a, b), (b, a)):
                if _expression(result) == _expression(chosen):
                    record(relation, chosen, other, True)
        return result

    def truth(original: Any, size: torch.SymInt) -> bool:
        if _is_called_by_model():
            record(sympy.Ne, size, 0, size != 0)
        return bool(original(size))

    def text(original: Any, size: torch.SymInt) -> str:
        name = str(original(size))
        return _Text(name) if _is_called_by_model() and not name.isdigit() else name

    methods: dict[str, patches.Replacement] = {
        **{name: functools.partial(compare, relation) for name, relation in _RELATIONS.items()},
        "sym_max": functools.partial(choose, sympy.Ge),
        "sym_min": functools.partial(choose, sympy.Le),
        "bool": truth,
        "repr": text,
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(patches.applied({patches.SYMINT[name]: x for name, x in methods.items()}))
        for namespace in namespaces:
            for name, function in (("isinstance", _isinstance), ("len", _len)):
                if name not in namespace:
                    namespace[name] = function
                    stack.callback(namespace.pop, name)
        yield found
