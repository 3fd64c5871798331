"""ONNX's own node tests. Each gives the expected outputs, or is refused for a reason that is listed here.

A few ask for each element to one unit of fp16, or for log(1 + 3e-8) in fp32. One that misses ONNX's tolerance
does not count as passed, and must still meet Ingot's accuracy rule.
"""

import collections
import copy
import functools
import random
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import ingot
from backends import AMPERE, HOPPER, on
from ingot import _onnx
from ingot._runtime.tensor_files import as_declared, to_numpy

CPU = {"target": "cpu", "device": "cpu"}
SHARDS = 16
SAMPLE = 12  # for each emulated target

# Any other refusal is lost coverage. They are listed by operator and reason, as each release adds cases.
NEWEST_OPSET = 29
MISSING_OPERATORS = """
    Bernoulli BitCast CausalConvWithState DFT DeformConv DequantizePacked Det GroupedMatMul ImageDecoder
    LinearAttention LogCumSumExp MelWeightMatrix NegativeLogLikelihoodLoss Optional Pack RandomUniformLike
    RegexFullMatch STFT Scatter SequenceMap SoftmaxCrossEntropyLoss StringConcat StringNormalizer StringSplit
    TfIdfVectorizer Unique Unpack Upsample
""".split()  # noqa: SIM905
MISSING_TYPES = r"the type (uint(16|32|64)|u?int[24]|float[468]e\w+|string) is not supported"
LIMITS = {
    "Attention": "softmax_precision is float64",
    "AveragePool": "dilations, ceil_mode and count_include_pad",
    "BatchNormalization": "training mode",
    "Cast": "saturate is 0",
    "Dropout": "training mode",
    "If": "is a list where Ingot needs a tensor",
    "MaxUnpool": "and output_shape is",
    "RoiAlign": "mode is 'max'",
}
RUN_TIME_INPUT = r"the data of the model's input '(.*?)'|its (?:trip count|condition) varies"


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some overflow on purpose
        cases = sorted(collect_testcases(), key=lambda case: case.name)
    # Before 1.24 these expect corners aligned with an output of fractional size.
    mistaken = r"test_resize_downsample_scales_\w+_align_corners$"
    return [case for case in cases if onnx.__version__ >= "1.24" or not re.match(mistaken, case.name)]


def as_array(tensor):
    return onnx.numpy_helper.to_array(tensor) if isinstance(tensor, onnx.TensorProto) else np.asarray(tensor)


def compile_case(case, backend):
    """The cases pass shapes, axes and options as inputs. Those that Ingot asks for become initializers."""
    model = copy.deepcopy(case.model)
    inputs = dict(zip([port.name for port in model.graph.input], case.data_sets[0][0], strict=True))
    while True:
        try:
            return ingot.compile(model, **backend), inputs
        except ingot.CompileError as error:
            needed = re.search(RUN_TIME_INPUT, str(error))
            if not needed or not inputs:
                raise
            name = needed[1] or next(iter(inputs))  # a loop's first inputs
            model.graph.initializer.append(onnx.numpy_helper.from_array(as_array(inputs.pop(name)), name))


def is_close(actual, expected, case):
    if "float" not in expected.dtype.name:
        return np.array_equal(actual, expected)
    rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol  # as in ONNX's runner
    return np.allclose(actual.astype(float), expected.astype(float), rtol, case.atol, equal_nan=True)


def is_half(array):
    return array.dtype.name.endswith("float16")


def fp32_outputs(case):
    """What ONNX's reference gives for a case in halves, when it works in fp32."""
    model = onnx.parser.parse_model(re.sub(r"\bb?float16\b", "float", onnx.printer.to_text(case.model)))
    for node, given in zip(model.graph.node, case.model.graph.node, strict=True):
        for attribute, original in zip(node.attribute, given.attribute, strict=True):
            if attribute.name == "to" and attribute.i in (
                onnx.TensorProto.FLOAT16,
                onnx.TensorProto.BFLOAT16,
            ):
                attribute.i = onnx.TensorProto.FLOAT
            if attribute.name == "value":
                attribute.t.CopyFrom(onnx.numpy_helper.from_array(widened(as_array(original.t))))
    inputs = zip(model.graph.input, case.data_sets[0][0], strict=True)
    return ReferenceEvaluator(model).run(None, {port.name: widened(as_array(x)) for port, x in inputs})


def widened(array):
    return array.astype(np.float32) if is_half(array) else array


def is_accurate(actual, expected, exact):
    finite = np.isfinite(exact)
    if "float" not in expected.dtype.name or not np.array_equal(
        actual[~finite], exact[~finite], equal_nan=True
    ):
        return np.array_equal(actual, expected)
    ours, theirs = (np.linalg.norm(x[finite].astype(float) - exact[finite]) for x in (actual, expected))
    norm = np.linalg.norm(exact[finite].astype(float))
    return ours <= (1.5 * theirs + 1e-4 * norm if is_half(expected) else 1e-5 * norm)


def kind_of_refusal(case, reason):
    graph, opsets = case.model.graph, {each.domain: each.version for each in case.model.opset_import}
    has_only_tensors = all(port.type.HasField("tensor_type") for port in (*graph.input, *graph.output))
    if missing := re.findall(r"\n  (\S+)", reason.partition("that Ingot does not support:")[2]):
        is_old = opsets.get("", NEWEST_OPSET) < 11
        if is_old or all(name in MISSING_OPERATORS or "::" in name for name in missing):
            return "unsupported"
    if re.search(MISSING_TYPES, reason) or ("is not a tensor" in reason and not has_only_tensors):
        return "unsupported"
    if (node := re.match(r"cannot import (\w+) \(node '", reason)) and LIMITS.get(node[1], "\0") in reason:
        return "refused"
    return "unsupported" if opsets.get("", 0) > NEWEST_OPSET else "wrong"


def outcome_of(case, backend):
    try:
        model, inputs = compile_case(case, backend)
    except ingot.CompileError as error:
        return kind_of_refusal(case, str(error)), str(error)
    outputs = model.run([as_declared(as_array(tensor), None) for tensor in inputs.values()])
    expected = [as_array(tensor) for tensor in case.data_sets[0][1]]
    types = [(port.dtype, tuple(output.shape)) for port, output in zip(model.outputs, outputs, strict=True)]
    if types != [(array.dtype.name, array.shape) for array in expected]:
        return "wrong", f"the outputs are {types}"
    outputs = [to_numpy(output) for output in outputs]
    if all(is_close(*pair, case) for pair in zip(outputs, expected, strict=True)):
        return "passed", ""
    exact = fp32_outputs(case) if any(map(is_half, expected)) else expected
    return "accurate" if all(map(is_accurate, outputs, expected, exact)) else "wrong", "the values differ"


def check(cases, backend):
    outcomes = collections.defaultdict(dict)
    for case in cases:
        outcome, reason = outcome_of(case, backend)
        outcomes[outcome][case.name] = reason
    print({outcome: len(names) for outcome, names in outcomes.items()})
    assert not outcomes["wrong"]
    return outcomes


def check_share(cases, backend):
    outcomes = check(cases, backend)
    assert len(outcomes["passed"]) > 9 * len(outcomes["accurate"]), outcomes["accurate"]


def test_all_on_the_cpu():
    check_share(all_cases(), CPU)


@pytest.mark.parametrize("backend", [HOPPER[0], AMPERE[0]])
def test_a_sample_on_the_emulator(backend):
    single = [case for case in all_cases() if "_expanded" not in case.name]
    assert check(random.Random(backend["target"]).sample(single, SAMPLE), backend)["passed"]


@pytest.mark.rotates
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("backend", [on("gpu", "sm_90")])
def test_all_on_a_gpu(backend, shard):
    check_share(all_cases()[shard::SHARDS], backend)


@pytest.mark.skipif(onnx.__version__ < "1.24", reason="the table has newer operators")
def test_the_table_is_wide_and_names_what_onnx_defines():
    assert len(_onnx.operators()) >= 130
    assert not _onnx.operators().keys() & MISSING_OPERATORS
    defined = collections.defaultdict(set)
    for schema in onnx.defs.get_all_schemas_with_history():
        defined[schema.name].update(schema.attributes)
    for name, attributes in _onnx.operators().items():
        assert "::" in name or (onnx.defs.has(name) and set(attributes) <= defined[name]), name
