"""The language of rules: each quantity and test on both sides of its limit, and its errors."""

import re

import numpy as np
import pytest

import tests.ops.cases  # noqa: F401 (fills CASES)
from accelerator_server import SimulatedDevice
from accelerator_server.profiles import quantities
from accelerator_server.profiles.profile import load_profile
from delegate import ConfigError, Delegate, Device
from delegate.ir import dims
from delegate.ops import OPS
from delegate.testing import ModelBuilder
from tests.ops.draw import CASES, Draw
from tests.server.samples import tensor, unary
from tests.support.rewrites import with_unknown_dims
from tests.support.single_ops import bias, constant, single, varying


@pytest.fixture
def write(tmp_path):
    def to_file(text, name="npu"):
        path = tmp_path / f"{name}.toml"
        path.write_text(text)
        return path

    return to_file


def refusals(path, model):
    (node,) = Delegate(SimulatedDevice(path)).plan(model).nodes
    assert (node.placement == "cpu") == bool(node.reasons)
    return [reason.message for reason in node.reasons]


def conv(**options):
    options = {"stride": (2, 5), "dilation": (1, 2), "padding": "SAME", **options}
    return single("CONV_2D", [2, 9, 8, 6], constant([4, 2, 3, 3], -5), bias(4, 7), **options)


MODELS = {
    "conv": conv,
    "pool": lambda: single("MAX_POOL_2D", [1, 8, 8, 2], size=2, stride=2, padding="SAME"),
    "depthwise": lambda: single("DEPTHWISE_CONV_2D", [1, 4, 4, 2], constant([1, 1, 1, 6]), bias(6)),
    "dense": lambda: single("FULLY_CONNECTED", [3, 8], varying([2, 8]), None),
    "mean": lambda: single("MEAN", [2, 3, 5, 7], [1, -1], scale=0.1),
    "pad": lambda: single("PAD", [2, 3, 5], [[0, 0], [0, 1], [0, 0]]),
    "slice": lambda: single("STRIDED_SLICE", [4, 4], [0, 0], [4, 4], [1, 2]),
    "resize": lambda: single("RESIZE_BILINEAR", [1, 3, 5, 1], [5, 7], align_corners=True),
    "transposed": lambda: single(
        "TRANSPOSE_CONV",
        [1, 4, 4, 2],
        constant([2, 3, 3, 2]),
        shape_first=[1, 9, 10, 2],
        stride=2,
        padding="VALID",
    ),
    "add": lambda: single("ADD", [2, 3], constant([3])),
}
LIMITS = [
    ("conv", "stride.max", 5, 3, "stride 5 is above npu's limit of 3"),
    ("conv", "stride.min", 2, 3, "stride 2 is below npu's limit of 3"),
    ("conv", "stride.height", 2, [1, 3], "npu does not take stride height 2, only 1 or 3"),
    ("conv", "stride.width.not", 2, 5, "npu does not take stride width 5"),
    ("conv", "Padding", "same", "valid", "npu does not take padding SAME, only VALID"),
    ("conv", "kernel.area.max", 6, 5, "kernel area 6 is above"),
    ("conv", "dilated_kernel.width.max", 5, 4, "dilated kernel width 5 is above"),
    ("conv", "groups", 2, 1, "groups 2, only 1"),
    ("conv", "weight_sum.max", 90, 89, "weight sum 90 is above"),
    ("conv", "input.depth.multiple_of", 3, 4, "input depth 6, only a multiple of 4"),
    ("conv", "input.batch", 2, 1, "input batch 2"),
    ("conv", "input.area", 72, 1, "input area 72"),
    ("conv", "input.rows", 144, 1, "input rows 144"),
    ("conv", "output.height", 5, 1, "output height 5"),
    ("conv", "output.width", 2, 1, "output width 2"),
    ("conv", "weights.elements", 72, 1, "weights elements 72"),
    ("conv", "tensors.extent.max", 9, 8, "tensor extent 9"),
    ("conv", "activations.type", "int8", "qint8/channel", "activation type qint8, only qint8/ch"),
    ("conv", "activations.rank.min", 4, 5, "activation rank 4 is below"),
    ("conv", "tensors.type", ["QINT8", "int32"], ["qint8"], "tensor type int32"),
    ("conv", "bias.value.max", 7, 6, "bias value 7"),
    ("conv", "padded", True, False, "npu takes CONV_2D only with input not padded"),
    ("pool", "padded", False, True, "MAX_POOL_2D only with input padded"),
    ("pool", "kernel.max", 2, 1, "kernel 2"),
    ("depthwise", "depth_multiplier", 3, 1, "depth multiplier 3"),
    ("dense", "weights.constant", False, True, "only with weights constant"),
    ("dense", "bias.present", False, True, "only with bias present"),
    ("dense", "keep_dims", False, True, "npu takes FULLY_CONNECTED only with keep dims on"),
    ("dense", "reduced_elements", 8, 1, "reduced elements 8"),
    ("mean", "reduced_elements.max", 21, 20, "reduced elements 21"),
    ("mean", "reduced_extent.max", 7, 6, "reduced extent 7"),
    ("mean", "along", [1, 3], [1, 2], "axis 3, only 1 or 2"),
    ("mean", "along_from_end.not", -2, -1, "axis -1"),
    ("mean", "scale_ratio.min", 0.5, 0.75, "scale ratio 0.5 is below npu's limit of 0.75"),
    ("mean", "parameters.constant", True, False, "only with parameter not constant"),
    ("mean", "outputs.zero_point", 0, 1, "output zero point 0"),
    (
        "mean",
        "input.quantization.same_as",
        "inputs.quantization",
        "output.quantization",
        "(scale 0.05, zero point 0) differs from output quantization (scale 0.1, zero point 0)",
    ),
    ("pad", "along", 1, 0, "axis 1"),
    ("slice", "along", 1, 0, "axis 1"),
    ("resize", "resize_factor", [1.5, 2], [2, 4], "resize factor 1.5, only 2 or 4"),
    ("transposed", "output_padding", [0, 1], 0, "output padding 1, only 0"),
    ("add", "broadcasts", True, False, "ADD only with broadcasting off"),
    ("add", "input_count.max", 2, 1, "input count 2"),
    ("add", "input1.rank", 1, 2, "input 1 rank 1"),
]


@pytest.mark.parametrize(("model", "key", "good", "bad", "words"), LIMITS)
def test_both_sides_of_a_limit(write, model, key, good, bad, words):
    def with_limit(limit):
        text = f"lowerings = []\nrules.r.require.{key} = {str(limit).lower()}"
        if isinstance(limit, str):
            text = f"lowerings = []\nrules.r.require.{key} = {limit!r}"
        return refusals(write(text), MODELS[model]())

    assert with_limit(good) == []
    (message,) = with_limit(bad)
    assert words in message


@pytest.mark.parametrize(
    ("keys", "binds"),
    [
        ('ops = ["conv_2d"]', True),
        ('ops = ["MAX_POOL_2D"]', False),
        ('except = ["CONV_2D"]', False),
        ('when.padding = "SAME"', True),
        ('when = { padding = "SAME", groups = 1 }', False),
        ('when = [{ padding = "VALID" }, { groups = 2 }]', True),
        ("when.keep_dims = false", False),
        ("unless.keep_dims = false", True),
        ("unless.stride.all_equal = true", True),
        ("unless = [{ groups = 1 }, { activations.rank.all_equal = true }]", False),
    ],
)
def test_conditions(write, keys, binds):
    assert bool(refusals(write(f"[rules.r]\nrequire.stride.max = 3\n{keys}"), conv())) == binds


def test_every_failure_is_a_reason_with_its_condition_and_hint(write):
    rule = 'when.padding = "SAME"\nrequire = { stride.max = 3, groups = 1 }\nhint = "pad first"'
    path = write(f'[rules.r]\nops = ["CONV_2D"]\n{rule}')
    assert refusals(path, conv()) == [
        "stride 5 is above npu's limit of 3, given padding SAME; pad first",
        "npu does not take groups 2, only 1, given padding SAME; pad first",
    ]
    line = "rule r, for CONV_2D: stride at most 3; groups 1, given padding SAME"
    assert line in SimulatedDevice(path).info().limits


@pytest.mark.parametrize(
    "keys",
    [
        "require.input.depth.max = 8",
        "when.input.depth.min = 8\nrequire.input.rank = 2",
        "unless.input.depth.min = 0\nrequire.input.rank = 2",
    ],
)
def test_an_unknown_dim_counts_against_an_operation(write, keys):
    device = SimulatedDevice(write(f"[rules.r]\n{keys}"))
    verdicts = [
        device.supported_operations(unary(OPS["RELU"](), tensor(dim)))[0].accepted
        for dim in (4, dims.symbol("n"))
    ]
    assert verdicts == [True, False]


def test_rules_are_inherited_replaced_and_dropped_by_name(write):
    write("rules.a.require.stride.max = 1\nrules.b.require.groups = 1", "base")
    counts = [
        len(refusals(write(f'extends = "base.toml"\n{keys}'), conv()))
        for keys in ("", "rules.A.require.stride.max = 5", "rules = { a = false, B = false }")
    ]
    assert counts == [2, 1, 0]


@pytest.mark.parametrize(
    ("keys", "shape", "words"),
    [
        ("min_rank = 1", [], "rank 0 is below npu's limit of 1"),
        ("equal_ranks = true", [3], "npu needs equal ranks"),
    ],
)
def test_keys_on_ranks(write, keys, shape, words):
    path = write(f"lowerings = []\n{keys}")
    assert refusals(path, single("ADD", [2, 3], constant([1, 3]))) == []
    assert words in refusals(path, single("ADD", [2, 3], constant(shape)))[0]


def test_signedness_spares_per_channel_weights(write):
    path = write('lowerings = []\nsignedness = "Unsigned"')

    def dense(dtype):
        builder = ModelBuilder()
        x = builder.input("x", [1, 4], dtype, scale=0.5)
        weights = builder.constant(np.ones((2, 4)), "int8", scale=[0.5, 0.25])
        return builder.build(builder.op("FULLY_CONNECTED", x, weights, None))

    assert refusals(path, dense("uint8")) == []
    assert refusals(path, dense("int8")) == ["npu takes unsigned 8-bit tensors only, not int8"]
    traits = [
        load_profile(write(keys)).signedness_trait
        for keys in ('signedness = "signed"', 'dtypes = ["uint8"]', "max_rank = 1")
    ]
    assert traits == ["signed", "unsigned", "any"]


def test_a_built_in_device_is_adjusted_key_by_key(write):
    keys = 'also = ["gather"]\nmax_working_bytes = 9\n[cost]\nMACS_per_cycle = 256'
    base, mine = load_profile("ethos-u55"), load_profile(write(f'extends = "ethos-u55"\n{keys}'))
    assert (mine.cost.macs_per_cycle, mine.cost.clock_hz) == (256, base.cost.clock_hz)
    assert (mine.only - base.only, mine.max_working_bytes) == ({"GATHER"}, 9)
    assert mine.rules.keys() == base.rules.keys()


@pytest.mark.slow
def test_every_quantity_can_be_measured_on_every_op(mocker):
    """Each is put to a random model of each op, with known dims and with unknown ones."""
    names = [*quantities._DERIVED, *quantities._attributes(frozenset(OPS))]
    names += [f"{pair}.{part}" for pair in quantities._PAIRS for part in quantities._PARTS]
    names += [f"{operand}.rank" for operand in quantities._OPERANDS]
    names += [f"tensors.{name}" for name in quantities._PROPERTIES]
    found = {name: quantities.find(name.split("."), frozenset(OPS)) for name in names}
    device, measured = mocker.Mock(spec=Device, wraps=SimulatedDevice()), set()
    for case in {case.op: case for case in reversed(CASES)}.values():
        outputs = case.build(draw := Draw(case.op, case.kind, np.random.default_rng(0)))
        model = draw.builder.build(*(outputs if isinstance(outputs, list) else [outputs]))
        for each in (model, with_unknown_dims(model, np.random.default_rng(0))):
            Delegate(device).plan(each)
    for (model,), _ in device.supported_operations.call_args_list:
        for operation in model.operations:
            use = quantities.Use(operation.definition, *operation.operands(model.operands))
            measured |= {name for name, each in found.items() if list(each.measure(use))}
    need_quantized_tensors = {name for name in quantities._DERIVED if "scale_ratio" in name}
    assert measured >= set(quantities._DERIVED) - need_quantized_tensors


ERRORS = {
    "rules = 3": "Expected `object`",
    "rules.r = true": "rules.r: expected a table",
    "rules.r = false": 'unknown inherited rule "r"',
    "rules.r.ops = []": "needs the key require",
    "rules.r.requires.groups = 1": 'did you mean "require"',
    'rules.r = { ops = ["CONV2D"], require.groups = 1 }': 'ops: unknown op "CONV2D"; did you',
    "rules.r = { ops = [1], require.groups = 1 }": "ops: expected a name",
    "rules.r = { hint = 1, require.groups = 1 }": "hint: expected text",
    'rules.r = { ops = ["RELU"], require.stride = 1 }': "attribute of this rule's ops",
    "rules.r.require = []": "expected a table of tests",
    "rules.r.require.stride = {}": "expected a quantity and its test",
    "rules.r.require.a.b.c.d = 1": "expected a quantity and its test",
    "rules.r.require.strides.max = 1": 'did you mean "stride"',
    "rules.r.require.stride.maxi = 1": 'did you mean "max"',
    "rules.r.require.groups.height = 1": 'unknown test "height"',
    "rules.r.require.input.rank.mx = 1": 'did you mean "max"',
    "rules.r.require.stride.max.min = 1": "nothing may follow",
    "rules.r.require.input.dept = 1": 'did you mean "depth"',
    "rules.r.require.input = 1": "needs one of the properties",
    'rules.r.require.stride.max = "3"': "stride.max: expected a number",
    "rules.r.require.stride.max = nan": "expected a number",
    "rules.r.require.stride = true": "expected a number",
    "rules.r.require.stride = []": "the list is empty",
    "rules.r.require.stride.multiple_of = 0": "above 0",
    "rules.r.require.stride.all_equal = false": "expected true",
    'rules.r.require.stride.same_as = "padding"': "a like quantity",
    'rules.r.require.padding = "SAM"': 'did you mean "SAME"',
    "rules.r.require.padding.max = 1": "is not a number",
    'rules.r.require.input.type = "qint9"': "did you mean",
    "rules.r.require.keep_dims = 1": "true or false",
    "rules.r.require.input.quantization = 1": "only same_as",
    'lowerings = ["lookup"]': 'did you mean "lookup_table"',
    'rounding = "banker"': "expected reference, single, double or ethos-u",
    "min_rank = 3\nmax_rank = 2": "min_rank 3 is above max_rank 2",
    "max_rank = 1\nMAX_RANK = 2": "given twice",
    "cost = 1": "cost: expected a table",
    "cost.clock_h = 1": 'did you mean "clock_hz"',
    "cost.clock_hz = 1": "missing required field `macs_per_cycle`",
}


@pytest.mark.parametrize(("text", "words"), ERRORS.items())
def test_errors(write, text, words):
    with pytest.raises(ConfigError, match=f"npu.toml: .*{re.escape(words)}"):
        load_profile(write(text))
