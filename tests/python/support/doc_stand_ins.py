"""Small models, inputs and files, under the names that the examples of the docs use without making them."""

import contextlib
import functools
import re
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx.parser
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn
from torch.export import Dim

import ingot

WIDTH = 16
BOUNDS = {"batch": (1, 64), "seq": (1, 512)}
INPUTS = {"input_ids": np.arange(16).reshape(2, 8), "attention_mask": np.ones((2, 8), np.int64)}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(100, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, input_ids, attention_mask):
        return self.head(self.words(input_ids) * attention_mask[..., None])


def classifier():
    layers = nn.Conv2d(3, 8, 8, stride=8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)
    return nn.Sequential(*layers).eval()


def text_names():
    ids, mask = map(torch.from_numpy, INPUTS.values())
    return {
        "module": Encoder().eval(),
        "args": (ids, mask),
        "shapes": [{0: Dim("batch", max=64)}] * 2,
        "input_ids": ids,
        "ids": ids,
        "attention_mask": mask,
        "mask": mask,
    }


def names_for(code):
    names = {"ingot": ingot, "torch": torch, "np": np}
    names |= {"weight": np.ones((WIDTH, 768), np.float16), "tensor": torch.ones(WIDTH, WIDTH)}
    names |= text_names()
    if "images" in code:
        names |= {"module": classifier(), "images": torch.randn(2, 3, 16, 16)}
    return names


def onnx_model(inputs=tuple(INPUTS)):
    ports = ", ".join(f"int64[batch, seq] {name}" for name in inputs)
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        encoder ({ports}) => (float[batch, seq, {WIDTH}] hidden) {{
          x = Gather(words, input_ids) hidden = MatMul(x, dense) }}""")
    random = np.random.default_rng(0)
    for name, rows in {"words": 30522, "pooler.dense.weight": WIDTH}.items():
        values = random.standard_normal((rows, WIDTH), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    model.graph.node[1].input[1] = "pooler.dense.weight"  # the text form has no dots
    return model


def write_program(path):
    names = text_names()
    torch.export.save(
        torch.export.export(names["module"], names["args"], dynamic_shapes=names["shapes"]), path
    )


@functools.cache
def compiled(use):
    if use == "c":
        graph = ingot.Graph()
        graph.output("y", graph.relu(graph.input("x", "float16", [graph.dim("batch", 1, 64), 768])))
        model = ingot.compile(graph, target="cpu")
    elif use == "serve":
        model = ingot.compile(onnx_model(["input_ids"]), dims=BOUNDS, target="cpu")
    else:
        model = ingot.compile(onnx_model(), dims={"batch": (1, 8), "seq": (1, 128)}, target="sm_80")
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.ingot"))
        return path.read_bytes()


def write_pretrained(name):
    """A folder of that name, which transformers takes before the model on Hugging Face."""
    import transformers

    import tiny_transformers as tiny

    if name.startswith("HuggingFaceTB/"):
        parts = tiny.llama(max_position_embeddings=256), tiny.byte_tokenizer()
    else:
        kind = transformers.BertForSequenceClassification if "sst-2" in name else transformers.BertModel
        parts = tiny.bert(kind), tiny.word_tokenizer()
    for part in parts:
        part.save_pretrained(name)


def write_files(code, language):
    """Those that the code names. The model is written anew, since a page's blocks speak of different ones."""
    use = "c" if language == "c" else "serve" if "ingot serve" in code else "tools"
    writers = {
        "model.ingot": lambda path: path.write_bytes(compiled(use)),
        "model.onnx": lambda path: onnx.save(onnx_model(), path),
        "model.pt2": write_program,
        "ids.npy": lambda path: np.save(path, INPUTS["input_ids"]),
        "mask.npy": lambda path: np.save(path, INPUTS["attention_mask"]),
        "inputs.npz": lambda path: np.savez(path, **INPUTS),
        "inputs.safetensors": lambda path: safetensors.numpy.save_file(INPUTS, path),
        "finetuned.safetensors": lambda path: safetensors.torch.save_file(Encoder().state_dict(), path),
        "image.f32": lambda path: path.write_bytes(bytes(64)),
    }
    for name in writers.keys() & re.findall(r"\w+\.\w+", code):
        if language == "sh" or language == "c" or not Path(name).exists():
            writers[name](Path(name))
    for name in re.findall(r"\b(?:HuggingFaceTB|sentence-transformers|distilbert)/[\w.-]+", code):
        if not Path(name).exists():
            write_pretrained(name)


def small_timm_model(name, **_):
    import timm

    assert timm.models.get_pretrained_cfg(name, allow_unregistered=False)
    return classifier()


def small_pipeline(name, dtype=None):
    """It has no attention, and takes one step: the example's image is large."""
    import diffusers

    import pipelines

    class Pipeline(diffusers.StableDiffusionPipeline):
        __call__ = functools.partialmethod(diffusers.StableDiffusionPipeline.__call__, num_inference_steps=1)

    pipe = pipelines.stable_diffusion(Pipeline, levels=1, mid_block_type=None)
    pipe.vae = diffusers.AutoencoderKL(
        block_out_channels=[4], norm_num_groups=2, mid_block_add_attention=False
    )
    return pipe.to(dtype=dtype)


@contextlib.contextmanager
def no_downloads(code):
    with contextlib.ExitStack() as stack:
        if "timm" in code:
            stack.enter_context(mock.patch("timm.create_model", small_timm_model))
        if "diffusers" in code:
            stack.enter_context(mock.patch("diffusers.DiffusionPipeline.from_pretrained", small_pipeline))
        yield


def replace_missing_gpus(monkeypatch):
    """Tensors stay on the CPU, and a file that no GPU here can run loads on the emulator."""
    load, present = ingot._core.load, [device for device, *_ in ingot._core.list_gpus()]

    def load_anywhere(path, device, *rest):
        engine = load(path, "emulator" if ":" in device and device not in present else device, *rest)
        return engine if engine.device else load(path, "emulator", *rest)

    monkeypatch.setattr(ingot._core, "load", load_anywhere)
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, device=None: tensor)
