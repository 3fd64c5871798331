"""Keeps torchvision's batched NMS and multi-level RoIAlign whole in a trace.

Both are Python that loops over what the data selects. src/import gives the meaning of the operators here.
"""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import torch

from . import patches

_library = torch.library.Library("ingot", "FRAGMENT")  # type: ignore[no-untyped-call]
for _schema in (
    "batched_nms(Tensor boxes, Tensor scores, Tensor classes, float iou_threshold) -> Tensor",
    "multilevel_roi_align(Tensor[] features, Tensor rois, Tensor levels, float[] scales, int pooled_height, "
    "int pooled_width, int sampling_ratio) -> Tensor",
):
    _library.define(_schema)  # type: ignore[no-untyped-call]


def _kept(boxes: torch.Tensor, *_: Any) -> torch.Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _pooled(features: Sequence[torch.Tensor], rois: torch.Tensor, *options: Any) -> torch.Tensor:
    return features[0].new_empty([rois.shape[0], features[0].shape[1], *options[2:4]])


torch.library.register_fake("ingot::batched_nms", _kept, lib=_library)
torch.library.register_fake("ingot::multilevel_roi_align", _pooled, lib=_library)


def _batched_nms(_: Any, boxes: Any, scores: Any, idxs: Any, iou_threshold: float) -> Any:
    return torch.ops.ingot.batched_nms(boxes, scores, idxs, iou_threshold)


def _multiscale_roi_align(
    _: Any, features: Any, boxes: Any, size: Sequence[int], sampling_ratio: int, scales: Any, mapper: Any
) -> Any:
    rois = sys.modules["torchvision.ops.poolers"]._convert_to_roi_format(boxes)
    return torch.ops.ingot.multilevel_roi_align(features, rois, mapper(boxes), scales, *size, sampling_ratio)


def whole_detection_operators() -> contextlib.AbstractContextManager[None]:
    if "torchvision.ops" not in sys.modules:  # a model that uses it has imported it
        return contextlib.nullcontext()
    replacements = dict.fromkeys(patches.BATCHED_NMS, _batched_nms)
    return patches.applied({**replacements, patches.MULTISCALE_ROI_ALIGN: _multiscale_roi_align})
