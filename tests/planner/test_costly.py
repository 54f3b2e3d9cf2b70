"""An operation that a device accepts, but calls costly."""

from dataclasses import replace

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import ConfigError, Delegate, Reason, Session, fit
from tests.rules.lowerings.images import Image
from tests.support.litert import LiteRt

PROFILE = """
extends = "reference"
lowerings = {lowerings}
{keys}
[rules.gaps]
ops = ["CONV_2D"]
costly = true
require.dilation.max = 2
[rules.resizes]
ops = ["RESIZE_BILINEAR"]
costly = true
require.resize_factor.max = 2
"""


@pytest.fixture
def profile(tmp_path):
    def write(keys="", lowerings=("dilation", "resize")):
        path = tmp_path / "chip.toml"
        path.write_text(PROFILE.format(keys=keys, lowerings=list(lowerings)))
        return str(path)

    return write


def dilated(dilation=3):
    image = Image("int8", (1, 12, 12, 4))
    return image.conv(4, (3, 3), dilation=dilation, padding="SAME"), [image.data]


def test_a_lowering_is_preferred_over_grpc_and_from_the_cache(profile, tmp_path):
    model, inputs = dilated()
    for _ in range(2):
        with (
            Delegate(profile(), cache_dir=tmp_path / "cache") as npu,
            Session(model, npu) as session,
        ):
            (node,) = session.plan.nodes
            (got,) = session.run(inputs).values()
        assert (node.placement, node.lowering) == ("device", ("dilation",))
        assert "dilation 3 is above" in node.tried[0].reasons[0].message
        np.testing.assert_array_equal(got, LiteRt(model).run(inputs)[0])


@pytest.mark.parametrize(
    ("keys", "lowerings", "dilation"),
    [("", ["dilation"], 2), ("", [], 3), ('without = ["RESHAPE"]', ["dilation"], 3)],
)
def test_it_stays_as_it_is_without_need_or_without_a_better_form(
    profile, keys, lowerings, dilation
):
    model, _ = dilated(dilation)
    (node,) = Delegate(SimulatedDevice(profile(keys, lowerings))).plan(model).nodes
    assert (node.placement, node.lowering, node.tried) == ("device", None, ())


def test_no_accuracy_is_given_up_for_cost(profile):
    model = Image("int8", (1, 4, 4, 2)).op("RESIZE_BILINEAR", [16, 16])
    (node,) = Delegate(SimulatedDevice(profile())).plan(model).nodes
    assert (node.placement, node.lowering, node.exact) == ("device", None, True)


def test_a_device_that_calls_everything_costly_still_gets_the_node(profile):
    class Grumbling(SimulatedDevice):
        def supported_operations(self, model, **options):
            verdicts = super().supported_operations(model, **options)
            return [replace(each, costly=[Reason("slow", "slow")]) for each in verdicts]

    (node,) = Delegate(Grumbling(profile())).plan(dilated()[0]).nodes
    assert (node.placement, node.lowering) == ("device", None)


def test_fit_writes_the_lowering_that_the_toolchain_lacks(profile):
    model, inputs = dilated()
    fitted = fit(model, Delegate(SimulatedDevice(profile(lowerings=[]))))
    assert "CONCATENATION" in [node.op for node in fitted.plan.nodes]
    assert not fitted.on_cpu
    np.testing.assert_array_equal(LiteRt(fitted.content).run(inputs), LiteRt(model).run(inputs))


@pytest.mark.parametrize(
    ("keys", "message"),
    [("costly = 1", "rules.a.costly: expected true"), ('costly = true\nlowering = "pack"', "both")],
)
def test_a_malformed_rule_is_named(profile, keys, message):
    with pytest.raises(ConfigError, match=message):
        SimulatedDevice(profile(f"[rules.a]\nrequire.input.rank = 4\n{keys}"))
