"""`nn.Module`, its parameters and its containers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ._errors import MissingName, lacks
from ._tensor import Tensor


class Parameter:
    """A constant. As in AITemplate, `value` is only kept for the caller, and does not set it."""

    def __init__(self, shape: Sequence[Any], dtype: str, name: str | None = None, value: Any = None) -> None:
        self._tensor, self._value = Tensor(shape, name, dtype=dtype), value

    def tensor(self) -> Tensor:
        return self._tensor

    def value(self) -> Any:
        return self._value


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Module:
    """Its children and parameters are its attributes of those classes, in the order they were set."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        raise MissingName(
            f"{type(self).__name__} has no '{name}' of its own, and {lacks(f'nn.Module.{name}')}"
        )

    def add_module(self, name: str, module: Any) -> None:
        setattr(self, name, module)

    register_module = add_module

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        setattr(self, name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        setattr(self, name, tensor)

    def get_submodule(self, target: str) -> Any:
        found = self
        for name in filter(None, target.split(".")):
            found = getattr(found, name)
        return found

    get_parameter = get_buffer = get_submodule

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return ((name, child) for name, child in vars(self).items() if isinstance(child, Module))

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = ""
    ) -> Iterator[tuple[str, Module]]:
        memo = set() if memo is None else memo
        if self not in memo:
            memo.add(self)
            yield prefix, self
            for name, child in self.named_children():
                yield from child.named_modules(memo, _joined(prefix, name))

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """One that is shared comes once, under its first name."""
        seen = set()
        for path, module in self.named_modules(prefix=prefix) if recurse else [(prefix, self)]:
            for name, parameter in vars(module).items():
                if isinstance(parameter, Parameter) and parameter not in seen:
                    seen.add(parameter)
                    yield _joined(path, name), parameter

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def name_parameter_tensor(self) -> None:
        for name, parameter in self.named_parameters():
            parameter.tensor()._attrs["name"] = name.replace(".", "_")


class _Container(Module):
    """Its entries may have any name, and may be None."""

    def __init__(self) -> None:
        self._modules: dict[str, Any] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Module):
            self._modules[name] = value
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        entries = vars(self).get("_modules", {})
        return entries[name] if name in entries else super().__getattr__(name)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return ((name, child) for name, child in self._modules.items() if child is not None)

    def __len__(self) -> int:
        return len(self._modules)


class ModuleList(_Container):
    def __init__(self, modules: Iterable[Any] | None = None) -> None:
        super().__init__()
        self.extend(modules or ())

    def append(self, module: Any) -> ModuleList:
        self._modules[str(len(self))] = module
        return self

    def extend(self, modules: Iterable[Any]) -> ModuleList:
        for module in list(modules):
            self.append(module)
        return self

    __iadd__ = extend

    def insert(self, index: int, module: Any) -> None:
        modules = list(self)
        modules.insert(index, module)
        self._modules = {str(i): each for i, each in enumerate(modules)}

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return (
                Sequential(*list(self)[index])
                if isinstance(self, Sequential)
                else ModuleList(list(self)[index])
            )
        return list(self)[index]

    def __setitem__(self, index: int, module: Any) -> None:
        self._modules[list(self._modules)[index]] = module

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._modules = {str(i): each for i, each in enumerate(modules)}


class Sequential(ModuleList):
    def __init__(self, *args: Any) -> None:
        is_named = len(args) == 1 and isinstance(args[0], Mapping)
        super().__init__(() if is_named else args)
        self._modules.update(args[0] if is_named else {})

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleDict(_Container):
    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        self._modules.update(modules or {})

    def __getattr__(self, name: str) -> Any:
        if name in ("keys", "values", "items", "update", "pop", "clear"):
            return getattr(self._modules, name)
        return super().__getattr__(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __getitem__(self, key: str) -> Any:
        return self._modules[key]

    def __setitem__(self, key: str, module: Any) -> None:
        self._modules[key] = module
