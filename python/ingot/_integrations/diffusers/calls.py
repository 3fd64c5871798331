"""How pipelines call each kind of part: which arguments they pass, which axes vary, and how far."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from diffusers.models.controlnets.controlnet import ControlNetOutput
from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput
from torch.utils import _pytree as pytree

from ..._runtime.errors import CompileError, InputError
from ..modules.calls import Arguments


@dataclasses.dataclass(frozen=True)
class Axis:
    """A dynamic axis of an argument, as `dimension * scale`, halved `level` times and rounded up."""

    dimension: str
    scale: int = 1
    level: int = 0


@dataclasses.dataclass(frozen=True)
class Ranges:
    given: Mapping[str, tuple[int, int]]  # in the user's units
    latent: int  # pixels along a side of one latent

    @staticmethod
    def parse(pipe: Any, given: Mapping[str, Any]) -> Ranges:
        latent, own = getattr(pipe, "vae_scale_factor", 8), pipe.unet.config.sample_size or 64
        sides = dict(zip(("height", "width"), (own, own) if isinstance(own, int) else own, strict=True))
        ranges = {}
        for name, value in given.items():
            unit = latent if name in sides else 1
            bounds = sides.get(name, 0) * latent if value is None else value
            match (bounds, bounds) if isinstance(bounds, int) else bounds:
                case (int(low), int(high)) if 0 < low <= high and low % unit == high % unit == 0:
                    ranges[name] = low, high
                case _:
                    raise CompileError(
                        f"{name} is {value!r}; give (min, max) or one number, with 0 < min <= max"
                        + (f", in multiples of {unit} pixels" if unit > 1 else "")
                    )
        return Ranges(ranges, latent)

    def dimensions(self) -> dict[str, tuple[int, int]]:
        """With the sides in latents."""
        return {
            name: (low // self._unit(name), high // self._unit(name))
            for name, (low, high) in self.given.items()
        }

    def _unit(self, name: str) -> int:
        return self.latent if name in ("height", "width") else 1

    def refuse(self, name: str, size: int) -> InputError:
        """`size` is in the units of `dimensions`."""
        (low, high), size = self.given[name], size * self._unit(name)
        return InputError(
            f"{name} is {size}, but the pipeline was compiled for {low} to {high}; call "
            f"ingot.diffusers.accelerate again with {name}=({min(low, size)}, {max(high, size)})"
        )


_BATCH = {0: Axis("batch")}


def _image(scale: int = 1, level: int = 0) -> dict[int, Axis]:
    return _BATCH | {2: Axis("height", scale, level), 3: Axis("width", scale, level)}


class Calls:
    copies = 1  # of each image in a batch, at most
    is_in_loop = False

    def __init__(self, pipe: Any, component: Any, ranges: Ranges) -> None:
        self.component, self.ranges = component, ranges
        self._note(pipe)

    def _note(self, pipe: Any) -> None:
        """Keeps what `example` needs to know of the pipeline, which must be free to go."""

    def dimensions(self) -> dict[str, tuple[int, int]]:
        dimensions = self.ranges.dimensions()
        return dimensions | {"batch": (1, dimensions["batch"][1] * self.copies)}

    def dtype(self, own: torch.dtype) -> torch.dtype:
        """The type that the pipeline is expected to run the part in."""
        return own

    def precision(self, asked: str | None, dtype: torch.dtype) -> str | None:
        return asked

    def is_predictable(self) -> bool:
        """Whether `example` can be known before the first call."""
        return True

    def example(self, dtype: torch.dtype) -> Arguments:
        """The call that the pipeline is expected to make."""
        raise NotImplementedError

    def normalized(self, arguments: Arguments) -> Arguments:
        """One form for the calls that one model can serve."""
        return arguments

    def axes(self, name: str, tensor: torch.Tensor, arguments: Arguments) -> dict[int, Axis]:
        return _BATCH if tensor.dim() else {}

    def adapt(self, traced: torch.nn.Module) -> None:
        """Changes the copy of the module that is traced, in a way that `result` undoes."""

    def result(self, output: Any, arguments: Arguments) -> Any:
        """What the module returns for these arguments, which are not normalised."""
        return output

    def _empty(self, channels: int, dtype: torch.dtype, scale: int = 1, level: int = 0) -> torch.Tensor:
        height, width = (-(-self.dimensions()[side][1] * scale >> level) for side in ("height", "width"))
        return torch.empty(1, channels, height, width, dtype=dtype)


class TextCalls(Calls):
    def _note(self, pipe: Any) -> None:
        is_second = self.component is getattr(pipe, "text_encoder_2", None)
        tokenizer = getattr(pipe, "tokenizer_2" if is_second else "tokenizer", None)
        most = self.component.config.max_position_embeddings
        self._length = min(getattr(tokenizer, "model_max_length", most), most)

    def example(self, dtype: torch.dtype) -> Arguments:
        ids = torch.zeros(1, self._length, dtype=torch.int64)
        uses_mask = getattr(self.component.config, "use_attention_mask", False)
        return {"input_ids": ids} | ({"attention_mask": ids} if uses_mask else {})

    def normalized(self, arguments: Arguments) -> Arguments:
        return arguments | {"output_hidden_states": True, "return_dict": True}

    def result(self, output: Any, arguments: Arguments) -> Any:
        if not arguments.get("output_hidden_states", self.component.config.output_hidden_states):
            output = type(output)(**{key: x for key, x in output.items() if key != "hidden_states"})
        return output if arguments.get("return_dict", True) else output.to_tuple()


class UNetCalls(Calls):
    is_in_loop = True

    def _note(self, pipe: Any) -> None:
        self._is_controlled = self.component is pipe.unet and getattr(pipe, "controlnet", None) is not None
        self.copies = 3 if hasattr(type(pipe), "image_guidance_scale") else 2  # for classifier-free guidance
        self._time_ids = 5 if pipe.config.get("requires_aesthetics_score") else 6

    def is_predictable(self) -> bool:
        return bool(getattr(self.component.config, "encoder_hid_dim_type", None) != "ip_image_proj")

    def example(self, dtype: torch.dtype) -> Arguments:
        config = self.component.config
        width = config.get("encoder_hid_dim") or pytree.tree_leaves(config.cross_attention_dim)[0]
        arguments: Arguments = {
            "sample": self._empty(config.in_channels, dtype),
            "timestep": 0,
            "encoder_hidden_states": torch.empty(1, self.dimensions()["tokens"][1], width, dtype=dtype),
        }
        if config.get("time_cond_proj_dim"):
            arguments["timestep_cond"] = torch.empty(1, config.time_cond_proj_dim, dtype=dtype)
        if config.addition_embed_type == "text_time":
            pooled = (
                config.projection_class_embeddings_input_dim - self._time_ids * config.addition_time_embed_dim
            )
            arguments["added_cond_kwargs"] = {
                "text_embeds": torch.empty(1, pooled, dtype=dtype),
                "time_ids": torch.empty(1, self._time_ids, dtype=dtype),
            }
        if self._is_controlled:
            skips = [(config.block_out_channels[0], 0)]
            for level, block in enumerate(self.component.down_blocks):
                channels = config.block_out_channels[level]
                skips += [(channels, level)] * len(block.resnets)
                skips += [(channels, level + 1)] * len(block.downsamplers or ())
            residuals = [self._empty(channels, dtype, level=level) for channels, level in skips]
            arguments["down_block_additional_residuals"] = residuals
            arguments["mid_block_additional_residual"] = residuals[-1]
        return arguments

    def normalized(self, arguments: Arguments) -> Arguments:
        sample = arguments["sample"]
        # Schedulers give integers or floats, and the embedding makes fp32 of either.
        timestep = torch.as_tensor(arguments["timestep"], dtype=torch.float32, device=sample.device)
        arguments = arguments | {"timestep": timestep.expand(len(sample)), "return_dict": False}
        if residuals := arguments.get("down_block_additional_residuals"):
            arguments["down_block_additional_residuals"] = tuple(residuals)
        return arguments

    def axes(self, name: str, tensor: torch.Tensor, arguments: Arguments) -> dict[int, Axis]:
        sample = arguments["sample"]
        if name == "controlnet_cond":
            shared = len(tensor) != len(sample)
            return {i: axis for i, axis in _image(self.ranges.latent).items() if i or not shared}
        if name in ("encoder_hidden_states", "encoder_attention_mask"):
            return _BATCH | {1: Axis("tokens")}
        for level in range(len(self.component.down_blocks) if tensor.dim() == 4 else 0):
            if all(tensor.shape[i] == -(-sample.shape[i] >> level) for i in (2, 3)):
                return _image(level=level)
        return _BATCH if tensor.shape[:1] == sample.shape[:1] else {}

    def result(self, output: Any, arguments: Arguments) -> Any:
        return UNet2DConditionOutput(*output) if arguments.get("return_dict", True) else output


def _permuted(outputs: Any, *order: int) -> Any:
    return pytree.tree_map(lambda x: x.permute(order), outputs)


class ControlNetCalls(UNetCalls):
    def example(self, dtype: torch.dtype) -> Arguments:
        image = self._empty(self.component.config.conditioning_channels, dtype, self.ranges.latent)
        return super().example(dtype) | {"controlnet_cond": image}

    def normalized(self, arguments: Arguments) -> Arguments:
        scale, device = arguments.get("conditioning_scale", 1.0), arguments["sample"].device
        # Filling, unlike copying from the host, does not wait for the GPU.
        scale = scale if torch.is_tensor(scale) else torch.full((), float(scale), device=device)
        return super().normalized(arguments) | {"conditioning_scale": scale}

    def adapt(self, traced: torch.nn.Module) -> None:
        """The results stay channels-last on their way to the U-Net."""
        traced.register_forward_hook(lambda _module, _args, outputs: _permuted(outputs, 0, 2, 3, 1))

    def result(self, output: Any, arguments: Arguments) -> Any:
        output = _permuted(output, 0, 3, 1, 2)
        return ControlNetOutput(*output) if arguments.get("return_dict", True) else output


class DecoderCalls(Calls):
    def _note(self, pipe: Any) -> None:
        self._is_upcast = hasattr(pipe, "text_encoder_2")  # of the pipelines, only SDXL's heed the flag
        self._is_half = pipe.unet.dtype == torch.float16

    def dimensions(self) -> dict[str, tuple[int, int]]:
        dimensions = super().dimensions()
        if self.component.use_tiling:
            tile = self.component.tile_latent_min_size
            dimensions |= {side: (1, min(dimensions[side][1], tile)) for side in ("height", "width")}
        return dimensions

    def dtype(self, own: torch.dtype) -> torch.dtype:
        upcasts = self._is_upcast and self.component.config.force_upcast and own == torch.float16
        return torch.float32 if upcasts else own

    def precision(self, asked: str | None, dtype: torch.dtype) -> str | None:
        """tf32 has the digits of fp16 and the range of fp32. PyTorch's convolutions use it too."""
        wants_fp16 = asked == "fp16" or (asked is None and self._is_half)
        return (
            "tf32" if wants_fp16 and self.component.config.force_upcast and dtype == torch.float32 else asked
        )

    def example(self, dtype: torch.dtype) -> Arguments:
        return {"sample": self._empty(self.component.config.latent_channels, dtype)}

    def axes(self, name: str, tensor: torch.Tensor, arguments: Arguments) -> dict[int, Axis]:
        return _image() if name == "sample" else {}


class EncoderCalls(DecoderCalls):
    def example(self, dtype: torch.dtype) -> Arguments:
        return {"sample": self._empty(self.component.config.in_channels, dtype, self.ranges.latent)}

    def axes(self, name: str, tensor: torch.Tensor, arguments: Arguments) -> dict[int, Axis]:
        return _image(self.ranges.latent)
