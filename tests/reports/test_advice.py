"""Advice names the nodes' op and says what to do, and doing it puts them on the device."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate
from delegate.reports import SideBySide, explain, write_html
from delegate.testing import ModelBuilder
from tests.planner.devices import chain

INT8 = {"dtype": "int8", "scale": 0.05}


def on(device, **options):
    return Delegate(SimulatedDevice(device), **options)


def single(op, shape, *more, keys=None, **attributes):
    b = ModelBuilder()
    return b.build(b.op(op, b.input("x", shape, **keys or {}), *more, **attributes))


def dense(keep_dims=False, bias=True):
    weights, zeros = np.ones((3, 4), np.float32), np.zeros(3, np.float32)
    return single(
        "FULLY_CONNECTED", [1, 2, 4], weights, zeros if bias else None, keep_num_dims=keep_dims
    )


def pool(stride):
    return single("MAX_POOL_2D", [1, 8, 8, 1], size=2, stride=stride, padding="VALID")


def resize(half_pixel_centers):
    size = np.int32([4, 4])
    return single("RESIZE_BILINEAR", [1, 2, 2, 1], size, half_pixel_centers=half_pixel_centers)


def advice_in(text):
    return text.partition("Fix this first:")[2].partition("gains")[0]


@pytest.mark.parametrize(
    ("limit", "refused", "advice", "mended"),
    [
        (
            "keep_dims = false",
            dense(keep_dims=True),
            "1 FULLY_CONNECTED (node 0): export it with keep dims off, and reshape its result",
            dense(keep_dims=False),
        ),
        (
            "bias.present = true",
            dense(bias=False),
            "1 FULLY_CONNECTED (node 0): give it a bias of zeros",
            dense(bias=True),
        ),
        (
            "half_pixel_centers = false",
            resize(True),
            "1 RESIZE_BILINEAR (node 0): resize with half pixel centers off",
            resize(False),
        ),
        ("stride.max = 2", pool(3), "(node 0): bring its stride down to 2 or less", pool(2)),
        ("stride.min = 2", pool(1), "(node 0): bring its stride up to 2 or more", pool(2)),
        ("stride = [1, 2]", pool(3), "(node 0): change its stride to 1 or 2", pool(1)),
        (
            "input.elements.max = 1000",
            single("ABS", [1001]),
            "1 ABS (node 0): bring its input elements down to 1,000, or split",
            single("ABS", [1000]),
        ),
        (
            "input.rank.max = 2",
            single("ABS", [2, 2, 2]),
            "1 ABS (node 0): merge or drop axes, down to a rank of 2",
            single("ABS", [2, 4]),
        ),
        (
            'input.type = "int32"',
            single("NEG", [2], keys={"dtype": "int64"}),
            "1 NEG (node 0): compute it in int32",
            single("NEG", [2], keys={"dtype": "int32"}),
        ),
        (
            'input.type = "float32"',
            single("RELU", [2], keys=INT8),
            "1 RELU (node 0): start from the float model",
            single("RELU", [2]),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and "=" in value else "",
)
def test_following_the_advice_lifts_the_limit(tmp_path, limit, refused, advice, mended):
    (chip := tmp_path / "chip.toml").write_text(f"lowerings = []\n[rules.r]\nrequire.{limit}")
    assert advice in advice_in(str(explain(refused, on(chip))))
    assert [node.placement for node in on(chip).plan(mended).nodes] == ["device"]


def test_the_op_and_the_action_are_in_every_form_of_the_report(tmp_path):
    found = explain(dense(keep_dims=True), on("nnapi-1.2"))
    write_html(found, tmp_path / "page.html")
    for text in (str(found), str(SideBySide((found,))), (tmp_path / "page.html").read_text()):
        assert "nnapi-1.2 takes FULLY_CONNECTED only with keep dims off" in text
        assert "1 FULLY_CONNECTED (node 0): export it with keep dims off" in text
    (advice,) = found.to_dict()["blockers"][0]["advice"]
    assert (advice["nodes"], advice["action"].startswith("export it")) == ([0], True)


def test_each_reason_of_a_blocker_names_its_own_nodes(profile):
    npu = on(profile(without=["EXP", "TANH"], prefix_only=True))
    advice = advice_in(str(explain(chain("RELU", "EXP", "TANH", "TANH", "TANH", "RELU"), npu)))
    assert "1 EXP (node 1): replace it" in advice
    assert "3 TANH (nodes 2, 3, 4): replace it" in advice


def test_an_option_is_named_where_it_is_the_cause():
    found = explain(chain("RELU", "TANH"), on("reference", exclude=["TANH"]))
    assert "1 TANH (node 1): take it out of --exclude" in advice_in(str(found))
