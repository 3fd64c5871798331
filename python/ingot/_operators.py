"""`ingot.attention`, and the call of any of Ingot's operators: by itself, or as a node of a trace."""

import sys
from typing import Any

import numpy as np

from ._runtime import eager
from ._runtime.arguments import band_of, count, number
from ._runtime.errors import InputError
from ._runtime.tensors import is_nested, jagged_axis, nested_like, same_sequences, values_of


def call(name: str, arguments: dict[str, Any], device: Any, given: tuple[Any, ...] = ()) -> Any:
    """`arguments` are those of the operator's schema in _torch/operators.py.

    `given` is for `eager.repeat`: all that the user passed, starting with `eager.TENSORS` in order.
    """
    for key in eager.TENSORS:
        value = arguments.get(key)
        if isinstance(value, (list, tuple)):
            arguments[key] = np.array(value)
        elif value is not None and not hasattr(value, "shape"):
            raise InputError(f"{key} is a {type(value).__name__}; pass a tensor")
    torch = sys.modules.get("torch")
    # As an operator of PyTorch's it refuses a backward pass, where it would otherwise be left out in silence.
    learns = any(getattr(value, "requires_grad", False) for value in arguments.values())
    if torch is None or not (eager.is_traced() or (learns and torch.is_grad_enabled())):
        return eager.run(name, arguments, device, given)

    from ._torch.operators import call_operator

    return call_operator(name, arguments, None if device is None else str(device))


def _on_nested(q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
    if not all(map(is_nested, (q, k, v))):
        raise InputError("q, k and v must all be nested tensors, or none of them")
    if options["offsets"] is not None or options["kv_offsets"] is not None:
        raise InputError("nested tensors bring their own offsets; leave out offsets and kv_offsets")
    values = [values_of(name, x) for name, x in zip("qkv", (q, k, v), strict=True)]
    if not same_sequences(k, v):
        raise InputError("k and v have different offsets; their sequences must be equally long")
    kv_offsets = None if k.offsets() is q.offsets() else k.offsets()
    result = attention(*values, **{**options, "offsets": q.offsets(), "kv_offsets": kv_offsets})
    return nested_like(q, result, jagged_axis("q", q))


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool | str = False,
    mask: Any = None,
    bias: Any = None,
    scale: float | None = None,
    softcap: float | None = None,
    window: int | tuple[int | None, int | None] | None = None,
    offsets: Any = None,
    kv_offsets: Any = None,
    max_length: int | None = None,
    layout: Any = None,
    block_size: int | None = None,
    device: Any = None,
) -> Any:
    """softmax(softcap(scale * q k') + bias) v over the keys that each query sees, or 0 if it sees none.

    By itself it compiles on first use. Inside a model that is being compiled it is one more operator.

    Args:
        q, k, v: [batch, heads, length, size]; with `offsets`, [tokens, heads, size]; or nested tensors.
            k and v may have fewer heads, and v another size.
        causal: True aligns the first query with the first key, and "bottom_right" the last with the last.
        mask, bias: Booleans (true is visible) and floats that broadcast to [batch, heads, queries, keys].
        scale: By default 1 / sqrt(size).
        softcap: Scores become softcap * tanh(score / softcap).
        window: How many keys a query sees (before, after) its own place. An int is both; None is all.
        offsets, kv_offsets: Where each sequence starts, then the last one's end. Keys default to `offsets`.
        max_length: An upper bound on the sequences' lengths.
        layout: Booleans, [query blocks, key blocks] or with heads first; or a FlexAttention `BlockMask`.
        block_size: Of the layout; a multiple of 16.
        device: "cuda:N", "hip:N", "cpu" or "emulator". By default q's GPU, or else as for `compile`.
    """
    given: tuple[Any, ...] = (q, k, v, mask, bias, layout, offsets, kv_offsets)
    given += (causal, scale, softcap, window, max_length, block_size, device and str(device))
    if (result := eager.repeat(given)) is not None:
        return result
    if is_nested(q) or is_nested(k) or is_nested(v):
        return _on_nested(q, k, v, {key: value for key, value in locals().items() if key in _OPTIONS})
    if offsets is None and (kv_offsets is not None or max_length is not None):
        raise InputError("kv_offsets and max_length describe packed sequences; give offsets too")
    for name, x in zip("qkv", (q, k, v), strict=True):
        if len(getattr(x, "shape", ())) < 2:
            shown = list(x.shape) if hasattr(x, "shape") else f"a {type(x).__name__}"
            raise InputError(f"{name} is {shown}; pass a tensor of [batch, heads, length, size]")
    band = band_of(causal, window)
    if hasattr(layout, "mask_mod"):
        if offsets is not None or block_size is not None:
            raise InputError(
                "a BlockMask has its own lengths and block size; leave out offsets and block_size"
            )

        from ._torch.block_mask import translate

        layout, block_size, band, detail = translate(layout, q, k, band)
        if detail is not None:
            mask = detail if mask is None else detail & mask
    elif (layout is None) != (block_size is None):
        raise InputError("layout and block_size go together; give both, or neither")
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "before": band.before,
        "after": band.after,
        "from_end": band.from_end,
        "mask": mask,
        "bias": bias,
        "scale": number("scale", scale),
        "softcap": number("softcap", softcap),
        "layout": layout,
        "block_size": 0 if block_size is None else count("block_size", block_size),
        "offsets": offsets,
        "kv_offsets": kv_offsets,
        "max_length": None if max_length is None else count("max_length", max_length),
    }
    return call("attention", arguments, device, given)


_OPTIONS = frozenset(attention.__kwdefaults__ or ())
