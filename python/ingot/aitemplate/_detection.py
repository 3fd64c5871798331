"""Non-maximum suppression and RoIAlign. Results have fixed sizes, and are filled up with zeros."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._dims import static
from ._elementwise import cast, clamp
from ._errors import Refused, refuse_options
from ._images import channels_first, channels_last
from ._operator import operator
from ._tensor import Tensor, aten, aten_results
from ._views import arange, batch_gather, concatenate, flatten, full, narrow, reshape, topk

_LEAST_SCORE = 0.001  # of a candidate of efficient_nms
_SECOND_LEVEL = 112  # the side of a box above which it is read from P3; each later level doubles it


def _corners(boxes: Tensor) -> list[Tensor]:
    return aten_results("unbind", cast(boxes, "float32"), dim=-1)


def _is_small(boxes: Tensor, side: float) -> Tensor:
    left, top, right, bottom = _corners(boxes)
    return aten("lt", aten("minimum", right - left, bottom - top), side)


def _survivors(boxes: Tensor, groups: Tensor, threshold: float, inclusive: bool) -> Tensor:
    """Which of the boxes, that come by falling score, overlap no earlier survivor of their group.

    With `inclusive`, the second corner is a pixel of the box.
    """
    left, top, right, bottom = _corners(boxes)
    flat = reshape(aten("stack", [left, top, right + inclusive, bottom + inclusive], dim=-1), [-1, 4])
    classes = flatten(aten("expand", groups, boxes.shape()[:-1]))
    scores = -cast(arange(flat._size(0)), "float32")
    kept = aten("ingot.batched_nms", flat, scores=scores, classes=classes, iou_threshold=float(threshold))
    marks = aten("index_put", full(flat._size(0), 0, "int32"), indices=[kept], values=full([], 1, "int32"))
    return reshape(aten("ne", marks, 0), boxes.shape()[:-1])


def _best(scores: Tensor, limit: int) -> tuple[Tensor, ...]:
    return topk(scores, k=min(limit, static(scores._size(1), "the number of boxes")))


def _first_kept(kept: Tensor, limit: int, *tensors: Tensor) -> list[Tensor]:
    """`limit` entries for each image: the kept ones in their order, then zeros."""
    is_real, order = _best(cast(kept, "float32"), limit)  # the sort is stable
    results = []
    for x in tensors:
        inner = x._rank() - 2
        mask = reshape(aten("ne", is_real, 0), [*order.shape(), *[1] * inner])
        chosen = aten("where", mask, batch_gather(x, order), 0)
        results.append(aten("constant_pad_nd", chosen, pad=[0, 0] * inner + [0, limit - order._size(1)]))
    return results


@operator
def batched_nms(x: Tensor, *, iou_threshold: float = 0.5, keep_n: int = -1) -> Tensor:
    """1 for each box that stays, of [boxes, 4] by falling score."""
    kept = cast(_survivors(x, full([], 0, "int64"), iou_threshold, True), "int64")
    return kept if keep_n < 0 else aten("where", aten("le", aten("cumsum", kept, dim=0), keep_n), kept, 0)


@operator
def nms(
    x: Tensor,
    scores: Tensor,
    *,
    preNmsTop: int = 2000,
    nmsMaxOut: int = 200,
    iouThreshold: float = 0.5,
    minBoxSize: float = 0,
) -> Tensor:
    """The boxes that stay, of [batch, boxes, 4]. Small ones rank last."""
    if minBoxSize:
        scores = aten("where", _is_small(x, minBoxSize), -math.inf, scores)
    boxes = batch_gather(x, _best(scores, preNmsTop)[1])
    return _first_kept(_survivors(boxes, arange(x._size(0), 1), iouThreshold, True), nmsMaxOut, boxes)[0]


@operator
def efficient_nms(
    boxes: Tensor,
    scores: Tensor,
    *,
    preNmsTop: int = 2000,
    nmsMaxOut: int = 200,
    iouThreshold: float = 0.5,
    minBoxSize: float = 0,
) -> tuple[Tensor, ...]:
    """The count, boxes, scores and classes of the detections in [batch, boxes, classes, 4]."""
    batch, _, classes = scores.shape()
    boxes = flatten(aten("expand", boxes, [*scores.shape(), 4]), start_dim=1, end_dim=2)
    scores = flatten(scores, start_dim=1)
    if minBoxSize:
        scores = aten("where", _is_small(boxes, minBoxSize), 0, scores)
    scores, order = _best(scores, preNmsTop)
    boxes, labels = batch_gather(boxes, order), aten("remainder", order, classes)
    # Here an overlap that equals the threshold suppresses too.
    threshold = float(np.nextafter(np.float32(iouThreshold), np.float32(-1)))
    kept = _survivors(boxes, aten("mul", arange(batch, 1), classes) + labels, threshold, False)
    kept = aten("logical_and", kept, aten("ge", scores, _LEAST_SCORE))
    found = clamp(aten("sum", cast(kept, "int64"), dim=1, keepdim=True), None, nmsMaxOut)
    return found, *_first_kept(kept, nmsMaxOut, boxes, scores, labels)


def _bins(pooled_size: int, sampling_ratio: int, aligned: bool) -> dict[str, Any]:
    sides = {"pooled_height": pooled_size, "pooled_width": pooled_size}
    return {**sides, "sampling_ratio": sampling_ratio, "aligned": bool(aligned)}


@operator
def roi_align(
    x: Tensor,
    rois: Tensor,
    *,
    num_rois: int,
    pooled_size: int,
    sampling_ratio: int,
    spatial_scale: float,
    position_sensitive: bool,
    continuous_coordinate: bool,
) -> Tensor:
    """Each row of `rois` is an image's index and a box. A negative index gives zeros."""
    refuse_options("RoIAlign", position_sensitive=position_sensitive)
    images = narrow(rois, 1, 0, 1)
    rois = concatenate([clamp(images, 0), narrow(rois, 1, 1, None)], 1)
    bins = _bins(pooled_size, sampling_ratio, continuous_coordinate)
    y = aten("torchvision.roi_align", channels_first(x), rois=rois, spatial_scale=spatial_scale, **bins)
    return aten("where", reshape(aten("gt", images, -1), [-1, 1, 1, 1]), channels_last(y), 0)


@operator
def multi_level_roi_align(
    p2: Tensor,
    p3: Tensor,
    p4: Tensor,
    p5: Tensor,
    rois: Tensor,
    *,
    num_rois: int,
    pooled_size: int,
    sampling_ratio: int,
    spatial_scale: float,
    position_sensitive: bool,
    continuous_coordinate: bool,
    im_shape: Sequence[int],
) -> Tensor:
    """Each image has `num_rois` boxes in turn. As in AITemplate, the levels' sizes give their scales."""
    refuse_options("RoIAlign", position_sensitive=position_sensitive)
    if not continuous_coordinate:
        raise Refused(
            "continuous_coordinate=False is ambiguous, as AITemplate acts as if it were True; pass that"
        )
    features, (height, width) = [p2, p3, p4, p5], im_shape
    scales = [static(x._size(1)) / height for x in features]
    if scales != [static(x._size(2)) / width for x in features]:
        raise Refused(f"the levels {[x.shape() for x in features]} do not have the proportions of im_shape")
    corners = _corners(reshape(rois, [-1, 5]))[1:]
    left, top, right, bottom = (
        clamp(x, 0, side) for x, side in zip(corners, [width, height] * 2, strict=True)
    )
    area = (right - left) * (bottom - top)
    levels = sum(cast(aten("gt", area, (_SECOND_LEVEL << i) ** 2), "int64") for i in range(3))
    images = cast(aten("floor_divide", arange(area._size(0)), num_rois), "float32")
    boxes = {"rois": aten("stack", [images, left, top, right, bottom], dim=1), "levels": levels}
    bins = _bins(pooled_size, sampling_ratio, True)
    maps = [channels_first(x) for x in features]
    return channels_last(aten("ingot.multilevel_roi_align", maps, scales=scales, **boxes, **bins))
