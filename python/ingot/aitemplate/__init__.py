"""Runs programs that were written for AITemplate. After `install()`, `import aitemplate` gives this layer."""

from ._imports import install

__all__ = ["install"]
