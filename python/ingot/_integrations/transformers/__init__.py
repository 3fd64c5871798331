"""Compiles transformers' models, in place or for a file."""

import importlib.util

from ..._runtime.errors import CompileError


def require_libraries() -> None:
    """The modules of this package import them."""
    for name in ("torch", "transformers"):
        if importlib.util.find_spec(name) is None:
            raise CompileError(
                f"a Hugging Face model needs {name}; run: pip install 'ingot-compiler[transformers]'"
            )
