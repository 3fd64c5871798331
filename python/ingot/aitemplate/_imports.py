"""Serves the `aitemplate` package from a table of its module paths."""

import importlib
import importlib.abc
import re
import sys
import types
from importlib.machinery import ModuleSpec
from typing import Any

from .._runtime.errors import Error
from ._errors import MissingModule, MissingName, lacks
from ._fused import find_operator
from ._operator import OPERATORS

_OPS = "_elementwise _attention _operator"
_FAMILIES = (
    "attention|b2b_bmm|common|conv|embedding|gemm_epilogue_vistor|gemm_special|gemm_universal|groupnorm|jagged|"
    "layernorm|padding|pool|reduce|softmax|tensor|upsample|vision_ops"
)
_GROUPS = r"b2b_bmm_base|bmm_xxx(_add)?|epilogue|groupnorm(_swish)?|math|(python|roi|view)_ops|relational"
_LAYERS = (
    "activation|attention|batch_norm|container|conv1d|conv2d|conv3d|dropout|dual_gemm|embedding|group_norm|"
    "identity|layer_norm|linear|module|padding|parameter|pool2d|pool3d|roi_ops|softmax|upsample|"
    "vanilla_attention|view_ops"
)

# Each path below `aitemplate`, and the files whose public names it shows. AITemplate has a module for each
# operator and layer; here all modules of a kind show the same names.
_PATHS = {
    "": "",
    r"\.compiler(\.compiler|\.model)?": "_compile _model",
    r"\.compiler\.base": "_dims _tensor _operator",
    r"\.compiler\.dtype": "_dtypes",
    r"\.compiler\.public": f"_dims _tensor {_OPS}",
    rf"\.compiler\.ops(\.({_FAMILIES})(?P<leaves>(\.\w+)*))?": _OPS,
    r"\.frontend(\.parameter)?": "_dims _tensor _nn_module",
    rf"\.frontend\.nn(\.({_LAYERS})|\.conv2d\.\w*conv2d\w*)?": "_nn_module _nn_layers _nn_attention",
    r"\.testing(\.detect_target)?": "_target",
    r"\.testing\.(benchmark_pt|profile|test_utils)": "_test_utils",
    r"\.testing\.jagged_utils": "_jagged_utils",
    r"\.utils": "",
    r"\.utils\.shape_utils": "_shape_utils",
    r"\.utils\.torch_utils": "_dtypes",
    r"\.utils\.import_path": "_test_utils",
}


def _files_of(path: str) -> list[str] | None:
    for pattern, files in _PATHS.items():
        if found := re.fullmatch(pattern, path.removeprefix("aitemplate")):
            leaves = (found.groupdict().get("leaves") or "").split(".")[1:]
            if all(re.fullmatch(_GROUPS, leaf) or find_operator(leaf) for leaf in leaves):
                return files.split()
    return None


def _public_names(file: types.ModuleType) -> list[str]:
    """Its `__all__`, or else the classes and functions that it defines."""
    own = (name for name, x in vars(file).items() if getattr(x, "__module__", "") == file.__name__)
    return vars(file).get("__all__") or [name for name in own if not name.startswith("_")]


class _Module(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        path = f"{self.__name__}.{name}"
        if "elementwise" in vars(self) and (found := find_operator(name)):
            return found
        if _files_of(path) is None:
            raise MissingName(lacks(path))
        return importlib.import_module(path)

    def __setattr__(self, name: str, value: object) -> None:
        # Importing the module `ops.softmax` must not hide the operator.
        if not (isinstance(value, _Module) and name in vars(self)):
            super().__setattr__(name, value)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname.partition(".")[0] != "aitemplate":
            return None
        if _files_of(fullname) is None:
            raise MissingModule(lacks(fullname), name=fullname)
        # All are packages, so that `from module import missing` ends up above.
        return ModuleSpec(fullname, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> types.ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        names: dict[str, Any] = {}
        files = _files_of(module.__name__) or []
        for file in files:
            source = importlib.import_module(f"{__package__}.{file}")
            names.update({name: getattr(source, name) for name in _public_names(source)})
            names.update(getattr(source, "EXPORTS", {}))
        if "_elementwise" in files:
            names.update(OPERATORS)
        vars(module).update(names, __all__=[name for name in names if not name.startswith("_")])


def install() -> None:
    """Makes `import aitemplate` give Ingot's layer in this process, even if AITemplate is installed."""
    if not isinstance(sys.modules.get("aitemplate", _Module("")), _Module):
        raise Error("AITemplate itself is imported already; call ingot.aitemplate.install() before that")
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
