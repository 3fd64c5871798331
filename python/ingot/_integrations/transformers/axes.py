"""Names the axes of a call's tensors, from the names that transformers gives its inputs.

An input such as `input_ids` *leads*: its name says what its axes are. The others, such as masks and labels,
follow a leader along the axes where their sizes agree. Any other axis is named as in `bbox_2`.
"""

from collections.abc import Sequence

Axes = tuple[str, ...]
Shape = tuple[int, ...]

# The first axis is the batch. These are the last ones, of which None has no name of its own.
_LEADERS: dict[str, tuple[str | None, ...]] = {
    "input_ids": ("tokens",),
    "inputs_embeds": ("tokens", None),
    "encoder_outputs": ("tokens", None),
    "input_values": ("samples",),
    "input_features": (),
    "pixel_values": ("height", "width"),
    "decoder_input_ids": ("decoder_tokens",),
    "decoder_inputs_embeds": ("decoder_tokens", None),
}


def _own(name: str, shape: Shape) -> list[str]:
    return [f"{name}_{axis}" for axis in range(len(shape))]


def _leading(name: str, shape: Shape, batch: str, last: Sequence[str | None]) -> Axes:
    axes = [batch, *_own(name, shape)[1:]]
    is_spectrogram = name == "input_values" and len(shape) > 2
    for axis, given in zip(range(len(shape) - 1, 0, -1), () if is_spectrogram else last[::-1], strict=False):
        axes[axis] = given or axes[axis]
    return tuple(axes[: len(shape)])


def _following(name: str, shape: Shape, leader: Shape, its_axes: Axes) -> Axes:
    axes = _own(name, shape)
    for axis, size in enumerate(shape):
        # A mask may also lack the channels of an image, or have an axis for queries and one for keys.
        from_end = [axis + len(leader) - len(shape), 1] if axis and "mask" in name else []
        for other in (*from_end[:1], axis, *from_end[1:]):
            if min(axis, 1) <= other < len(leader) and leader[other] == size:
                axes[axis] = its_axes[other]
                break
    return tuple(axes)


def name_axes(tensors: Sequence[tuple[str, Shape]], has_decoder: bool, counts_images: bool) -> list[Axes]:
    """Each tensor comes with the name of the argument that holds it.

    With `counts_images`, images that come with a text have a batch of their own, as CLIP's do.
    """
    names = [name for name, _ in tensors]
    table = {name: last for name, last in _LEADERS.items() if name in names}
    if has_decoder and "labels" in names and not any(name.startswith("decoder_") for name in table):
        table["labels"] = ("decoder_tokens",) if "pixel_values" not in table else ()
    if not table and names:
        table[names[0]] = ()
    leaders: dict[str, tuple[Shape, Axes]] = {}
    for name, last in table.items():
        shape = tensors[names.index(name)][1]
        batch = "images" if name == "pixel_values" and counts_images and leaders else "batch"
        leaders[name] = shape, _leading(name, shape, batch, last)

    def leader_of(name: str) -> str:
        family = "decoder" if name == "labels" else name.partition("_")[0]
        kin = [each for each in leaders if family in ("decoder", "pixel") and each.startswith(family)]
        return name if name in leaders else next(iter(kin or leaders))

    sizes: dict[str, int] = {}
    found = []
    for i, (name, shape) in enumerate(tensors):
        is_leader = name in leaders and i == names.index(name)
        axes = leaders[name][1] if is_leader else _following(name, shape, *leaders[leader_of(name)])
        # One name stands for one size.
        clashes = [sizes.setdefault(each, size) != size for each, size in zip(axes, shape, strict=True)]
        found.append(tuple(f"{name}{i}_{at}" if clashes[at] else each for at, each in enumerate(axes)))
    return found
