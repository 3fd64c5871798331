"""The helpers that users' tests and benchmarks import. Tensors are on the GPU if PyTorch has one."""

import contextlib
import enum
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

from ._attention import CausalType
from ._dims import is_static, static
from ._dtypes import string_to_torch_dtype
from ._target import detect_target
from ._tensor import Tensor


def _home() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def get_random_torch_tensor(shape: Sequence[int], dtype: str = "float16") -> torch.Tensor:
    if dtype == "bool":
        return torch.rand(shape, device=_home()) < 0.5
    return torch.randn(shape, dtype=string_to_torch_dtype(dtype), device=_home())


def get_torch_empty_tensor(shape: Sequence[int], dtype: str = "float16") -> torch.Tensor:
    return torch.empty(shape, dtype=string_to_torch_dtype(dtype), device=_home())


def get_torch_full_tensor(shape: Sequence[int], fill_value: float, dtype: str = "float16") -> torch.Tensor:
    return torch.full(shape, fill_value, dtype=string_to_torch_dtype(dtype), device=_home())


def get_torch_zeros_tensor(shape: Sequence[int], dtype: str = "float16") -> torch.Tensor:
    return get_torch_full_tensor(shape, 0, dtype)


def gen_input_tensor(shape: Sequence[Any], dtype: str = "float16", name: str | None = None) -> Tensor:
    return Tensor(shape, name, dtype=dtype, is_input=True)


def get_shape(shape: Sequence[Any], dim_to_value_dict: Mapping[str, int]) -> list[int]:
    return [static(dim) if is_static(dim) else dim_to_value_dict[dim._attrs["name"]] for dim in shape]


def epilogue_math_name_to_torch_fn(epilogue_math_name: str) -> Any:
    return (lambda x: x) if epilogue_math_name == "Identity" else getattr(F, epilogue_math_name.lower())


def get_attn_mask_per_causal_type(m: int, n: int, causal_type: CausalType, torch_dtype: Any) -> torch.Tensor:
    ones = torch.ones(m, n, dtype=torch_dtype, device=_home())
    if causal_type == CausalType.NO_CAUSAL:
        return ones
    return ones.tril() if causal_type == CausalType.UPPER_RIGHT_EMPTY else ones.triu()


class TestEnv(enum.Enum):
    """A test for one NVIDIA generation runs on the later ones too."""

    __test__ = False

    CUDA_LESS_THAN_SM80 = 1
    CUDA_SM80 = 2
    CUDA_SM90 = 3
    ROCM = 100


def _runs_here(needed: TestEnv) -> bool:
    newest = TestEnv.CUDA_SM90 if detect_target()._arch == "90" else TestEnv.CUDA_SM80
    return bool(needed.value <= newest.value)


def filter_test_cases_by_params(params: Mapping[TestEnv, Sequence[Any]]) -> dict[str, Any]:
    """The arguments for `parameterized.expand`."""
    cases = [case for needed, group in params.items() if _runs_here(needed) for case in group]
    return {"input": cases, "skip_on_empty": True}


def filter_test_cases_by_test_env(cls: type) -> None:
    """Removes the tests whose names end in another platform."""
    for ending, needed in (("sm90", TestEnv.CUDA_SM90), ("rocm", TestEnv.ROCM)):
        for name in list(vars(cls)):
            if name.startswith("test_") and name.endswith(ending) and not _runs_here(needed):
                delattr(cls, name)


@contextlib.contextmanager
def env_variables(**kwargs: Any) -> Iterator[None]:
    """None unsets a variable."""
    with mock.patch.dict(os.environ, {name: str(value) for name, value in kwargs.items()}):
        for name in [name for name, value in kwargs.items() if value is None]:
            del os.environ[name]
        yield


def benchmark_torch_function(iters: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    """Milliseconds for each call, after a few to warm up."""

    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            function(*args, **kwargs)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    seconds(5)
    return seconds(iters) * 1e3 / iters


def profile_callable(
    func: Callable[[], Any], cache_flush_slab: torch.Tensor, n_iter: int
) -> tuple[list[float], list[float]]:
    """For each call on a cold cache, the microseconds in its kernels, and from the first to the last."""
    busy, spans = [], []
    for _ in range(n_iter + 1):  # the first warms up
        cache_flush_slab.zero_()
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            func()
            torch.cuda.synchronize()
        kernels = [event.time_range for event in profile.events() or () if event.device_type.name == "CUDA"]
        busy.append(sum(kernel.end - kernel.start for kernel in kernels))
        spans.append(max(kernel.end for kernel in kernels) - min(kernel.start for kernel in kernels))
    return busy[1:], spans[1:]


def import_parent(filepath: str, level: int) -> None:
    """Lets a script import from the folder so many levels above its own, and no longer from its own."""
    folders = Path(filepath).resolve().parents
    sys.path[:] = [entry for entry in sys.path if entry != str(folders[0])] + [str(folders[level])]
