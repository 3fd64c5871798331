"""The accuracy rule, as relative L2 error against PyTorch in a wider type.

In fp16 and bf16, Ingot may err 1.5 times as much as PyTorch does in that type, plus 1e-4. In fp32 it may err
by 1e-5 for one operator and 1e-4 for a model, or by 3 times PyTorch's own error where that is more. Integers,
booleans, infinities and NaN must be exact.

PyTorch's error counts only where its result is finite, so the limit always is. A second bound holds for each
element, so that one wrong value among millions fails.
"""

import copy
import math

import torch
from torch.utils import _pytree as pytree

from ingot._compile import compile_with

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
HALVES = FLOATS[1:]
ELEMENT_MARGIN = 8  # standard deviations, were errors normal


class Function(torch.nn.Module):
    """A module whose forward is this function of tensors."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def randomize(module, seed=0):
    """Replaces the zeros and ones that biases, scales and statistics start as: they hide folding bugs."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if not tensor.is_floating_point() or (tensor.dim() > 1 and tensor.any()):
                continue
            noise = torch.randn(tensor.shape, generator=generator, device="cpu")
            is_scale = name.endswith(("running_var", "weight", "gamma")) and tensor.dim() == 1
            tensor.copy_((noise * 0.2).exp() if is_scale else noise * 0.1)
    return module.eval()


def converted(inputs, dtype, device=None):
    """The same structure with its floating-point tensors in another type."""

    def convert(tensor):
        return tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)

    return pytree.tree_map_only(torch.Tensor, convert, inputs)


def relative_error(actual, exact):
    """Over the elements that are finite in `exact`."""
    finite = exact.isfinite()
    actual, exact = actual.double()[finite], exact.double()[finite]
    return ((actual - exact).norm() / exact.norm().clamp_min(1e-300)).item()


def element_limits(theirs, truth, limit):
    """Errors follow the size of an element, and where terms cancel, the size of the others in its rows."""
    size = truth.abs()
    typical = size.square().mean().sqrt().expand_as(size)
    for axis in range(truth.dim()):
        typical = typical.maximum(size.square().mean(axis, keepdim=True).sqrt())
    return (ELEMENT_MARGIN * limit * (size + typical)).clamp_min(3 * (theirs - truth).abs().max())


def assert_floats_accurate(name, ours, theirs, truth, limit_for):
    """`limit_for` gives the limit for PyTorch's own error."""
    dtype, truth = ours.dtype, truth.double()
    stored = truth.to(dtype).double()  # infinite where the type cannot hold the true value
    ours, theirs = ours.double(), theirs.double()
    special = ~stored.isfinite()
    torch.testing.assert_close(
        ours[special], stored[special], equal_nan=True, msg=lambda text: f"{name}: {text}"
    )
    # Where PyTorch alone overflows on the way, the best that the type can hold stands in for it.
    theirs = theirs.where(theirs.isfinite(), stored)
    ours, theirs, truth = (x.where(~special, 0) for x in (ours, theirs, truth))
    error, own_error = relative_error(ours, truth), relative_error(theirs, truth)
    limit = limit_for(own_error)
    assert math.isfinite(limit), f"PyTorch's own error in {name} is {own_error}"
    assert error <= limit, f"{name} errs by {error:.2e}; the limit is {limit:.2e}, PyTorch's {own_error:.2e}"
    if ours.numel():
        excess = (ours - truth).abs() - element_limits(theirs, truth, limit)
        at = excess.argmax()
        assert excess.max() <= 0, f"element {at} of {name} is {ours.flatten()[at]}, not {truth.flatten()[at]}"


def assert_accurate(actual, own, exact, *, operator=False):
    """`own` is PyTorch's result in the type under test, and `exact` its result in a wider one."""
    leaves = [pytree.tree_leaves_with_path(result) for result in (actual, own, exact)]
    assert [path for path, _ in leaves[0]] == [path for path, _ in leaves[1]], "the structures differ"
    for (path, ours), (_, theirs), (_, truth) in zip(*leaves, strict=True):
        name = f"output{pytree.keystr(path)}"
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs, name
            continue
        ours, theirs, truth = ours.cpu(), theirs.cpu(), truth.cpu()
        assert ours.shape == theirs.shape, f"{name} has shape {ours.shape}, not {theirs.shape}"
        assert ours.dtype == theirs.dtype, f"{name} is {ours.dtype}, not {theirs.dtype}"
        if not ours.is_floating_point():
            assert torch.equal(ours, theirs), f"{name} differs in {(ours != theirs).sum()} elements"
        elif ours.dtype in HALVES:
            assert_floats_accurate(name, ours, theirs, truth, lambda own: 1.5 * own + 1e-4)
        else:
            assert_floats_accurate(
                name, ours, theirs, truth, lambda own: max(1e-5 if operator else 1e-4, 3 * own)
            )


def assert_converted_accurate(actual, module, args, precision, kwargs=None):
    """The rule for an fp32 module under `precision`: that for halves, and within 3 times autocast's error."""
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}[precision]
    call = (tuple(args), kwargs or {})

    def run(module, call):
        with torch.no_grad():
            return [x for x in pytree.tree_leaves(module(*call[0], **call[1])) if isinstance(x, torch.Tensor)]

    exact, own = run(module, call), run(copy.deepcopy(module).to(dtype), converted(call, dtype))
    with torch.autocast(exact[0].device.type, dtype):
        mixed = run(module, call)
    ours = [x for x in pytree.tree_leaves(actual) if isinstance(x, torch.Tensor)]
    for i, results in enumerate(zip(ours, own, mixed, exact, strict=True)):
        got, halved, autocast, truth = (x.cpu() for x in results)
        assert (got.shape, got.dtype) == (truth.shape, truth.dtype)
        limits = [1.5 * relative_error(halved, truth) + 1e-4, max(3 * relative_error(autocast, truth), 1e-5)]
        limits = [limit for limit in limits if math.isfinite(limit)]
        assert limits, f"PyTorch has no finite result for output {i} in {precision}"
        assert_floats_accurate(f"output {i}", got, truth, truth, lambda _, limits=limits: min(limits))


def assert_matches(
    module,
    args,
    dtype,
    backend,
    *,
    kwargs=None,
    more_inputs=(),
    operator=False,
    reference_device=None,
    **options,
):
    """Compiles a copy of the module in `dtype`, holds it to the rule, and returns the model.

    Args:
        module: A module, or a function of tensors.
        more_inputs: Further calls to check, each a tuple of arguments or a dict of keyword arguments.
        operator: Applies the stricter limit for one operator, against fp64.
        reference_device: Where PyTorch runs. By default on the CPU, as the inputs are given.
        options: For the compiler, such as `dynamic_shapes`, `optimize` and `candidate`.
    """
    module = module if isinstance(module, torch.nn.Module) else Function(module)
    tested = copy.deepcopy(module).eval().to(dtype)
    calls = [(tuple(args), kwargs or {})] + [((), c) if isinstance(c, dict) else (c, {}) for c in more_inputs]
    calls = converted(calls, dtype)
    if isinstance(module, Function) and isinstance(options.get("dynamic_shapes"), (tuple, list)):
        options["dynamic_shapes"] = {"args": tuple(options["dynamic_shapes"])}
    model = compile_with(tested, *calls[0], **backend, **options)

    # One operator's references start from the rounded weights, so that only arithmetic is compared.
    wide_type = torch.float64 if operator or dtype == torch.float64 else torch.float32
    wide = copy.deepcopy(tested if operator else module).eval().to(device=reference_device, dtype=wide_type)
    tested.to(reference_device)

    def reference(module, call, dtype):
        args, kwargs = converted(call, dtype, reference_device)
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return module(*args, **kwargs)

    for call in calls:
        actual = model(*call[0], **call[1])
        own = reference(tested, call, dtype)
        exact = own if wide_type == dtype else reference(wide, call, wide_type)
        assert_accurate(actual, own, exact, operator=operator)
    return model
