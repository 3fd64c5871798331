"""Enlarges pictures four times with ESRGAN. One compiled model takes every size.

python examples/esrgan.py small.png [more.png ...] [--weights RealESRGAN_x4plus.pth]
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.io import decode_image, write_png

import ingot

WIDTH, GROWTH = 64, 32


def convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class DenseBlock(nn.Module):
    """Ingot gives all its concatenations one buffer, and each convolution writes its part of that."""

    def __init__(self) -> None:
        super().__init__()
        for i in range(5):
            self.add_module(f"conv{i + 1}", convolution(WIDTH + i * GROWTH, GROWTH if i < 4 else WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        *layers, last = self.children()
        features = [x]
        for layer in layers:
            features.append(F.leaky_relu(layer(torch.cat(features, 1)), 0.2))
        return x + 0.2 * last(torch.cat(features, 1))


class ResidualBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rdb1, self.rdb2, self.rdb3 = DenseBlock(), DenseBlock(), DenseBlock()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 0.2 * self.rdb3(self.rdb2(self.rdb1(x)))


class RRDBNet(nn.Module):
    """Its layers have the names that Real-ESRGAN's checkpoints use."""

    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.conv_first, self.conv_last = convolution(3, WIDTH), convolution(WIDTH, 3)
        self.body = nn.Sequential(*(ResidualBlock() for _ in range(blocks)))
        self.conv_body, self.conv_up1, self.conv_up2, self.conv_hr = (
            convolution(WIDTH, WIDTH) for _ in range(4)
        )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        x = self.conv_first(pixels)
        x = x + self.conv_body(self.body(x))
        for layer in (self.conv_up1, self.conv_up2):
            x = F.leaky_relu(layer(F.interpolate(x, scale_factor=2.0)), 0.2)
        return self.conv_last(F.leaky_relu(self.conv_hr(x), 0.2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="+", type=Path)
    parser.add_argument(
        "--weights", help="a checkpoint of Real-ESRGAN for 4 times; without one they are random"
    )
    parser.add_argument("--blocks", type=int, default=23)
    parser.add_argument("--largest", type=int, default=512, help="the longest side of a picture")
    options = parser.parse_args()

    module = RRDBNet(options.blocks).eval()
    if options.weights:
        state = torch.load(options.weights, "cpu", weights_only=True)
        module.load_state_dict(state.get("params_ema", state.get("params", state)))
    sides = {
        i: torch.export.Dim(name, min=1, max=options.largest) for i, name in [(2, "height"), (3, "width")]
    }
    example = torch.empty(1, 3, options.largest, options.largest)
    model = ingot.compile(module, (example,), dynamic_shapes=(sides,), precision="fp16")

    for path in options.pictures:
        (large,) = model(decode_image(path, "RGB")[None] / 255)
        out = path.with_name(f"{path.stem}_x4.png")
        write_png((large.clamp(0, 1) * 255).round().byte(), str(out))
        print(f"Wrote {out}, {large.shape[2]} x {large.shape[1]}, on {model.device}")


if __name__ == "__main__":
    main()
