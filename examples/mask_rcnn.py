"""Runs torchvision's Mask R-CNN on a picture: backbone, proposals, NMS and heads in one compiled model.

python examples/mask_rcnn.py picture.jpg [--random-weights]
"""

import argparse

import torch
from torchvision.io import decode_image
from torchvision.models.detection import MaskRCNN, MaskRCNN_ResNet50_FPN_Weights, maskrcnn_resnet50_fpn
from torchvision.models.detection.image_list import ImageList

import ingot

WEIGHTS = MaskRCNN_ResNet50_FPN_Weights.DEFAULT


class Detector(torch.nn.Module):
    """All of the model but the resizing before it and the pasting of masks after it."""

    def __init__(self, model: MaskRCNN, sizes: list[tuple[int, int]]) -> None:
        super().__init__()
        self.model, self.sizes = model, sizes

    def forward(self, pixels: torch.Tensor) -> list[dict[str, torch.Tensor]]:
        features = self.model.backbone(pixels)
        proposals, _ = self.model.rpn(ImageList(pixels, self.sizes), features)
        # torchvision branches on this. Said here, it is checked in each run.
        torch._check(proposals[0].shape[0] > 0)
        return self.model.roi_heads(features, proposals, self.sizes)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    options = parser.parse_args()

    weights = None if options.random_weights else WEIGHTS
    model = maskrcnn_resnet50_fpn(weights=weights, weights_backbone=None).eval()
    picture = decode_image(options.picture, "RGB") / 255
    images, _ = model.transform([picture])

    compiled = ingot.compile(Detector(model, images.image_sizes), (images.tensors,))
    (found,) = model.transform.postprocess(compiled(images.tensors), images.image_sizes, [picture.shape[1:]])
    print(f"{len(found['scores'])} objects, on {compiled.device}")
    for box, label, score, mask in zip(
        *(found[key][:10] for key in ("boxes", "labels", "scores", "masks")), strict=True
    ):
        name = WEIGHTS.meta["categories"][label]
        print(f"  {score:.2f}  {name:14} {box.round().int().tolist()}, {(mask > 0.5).sum()} pixels")


if __name__ == "__main__":
    main()
