"""`conform` on a device with a whole-graph compiler, and on its optional methods."""

import re
from dataclasses import replace
from functools import partial

import pytest

import delegate
from accelerator_server import serve
from delegate import Compilation, Cost, DeviceError, DeviceTolerance, Reason, Verdict
from delegate.device.client.connection import Connection
from delegate.ops import OPS
from delegate.testing import conform
from delegate.testing.contract.suite import Suite
from tests.support.whole_graph import WholeGraph


def taking(*ops):
    return set(OPS) - set(ops)


def checked(device, name):
    with serve(device) as server:
        return Suite(partial(Connection, server.address), None, 30).check(name)


class Toolchain(WholeGraph):
    """`spoil` changes each answer of its optional methods, and also gets the options."""

    def __init__(self, spoil=lambda answer, **options: answer, **behaviour):
        super().__init__(compiler="acme 1.0", host_runtime="acme-rt", **behaviour)
        self.spoil = spoil

    def compile(self, content, **options):
        count = len(delegate.Session(content).plan.nodes)
        file = b"" if options.get("figures_only") else b"compiled"
        verdicts = [Verdict(cost=Cost(compute_cycles=10))] * count
        return self.spoil(Compilation(verdicts=verdicts, content=file, sram_bytes=64), **options)

    def host_operations(self, model, **options):
        return self.spoil([Verdict()] * len(model.operations), **options)


class TakingAnyFile(Toolchain):
    def compile(self, content, **options):
        return Compilation(verdicts=[Verdict()] * 2, content=b"compiled")


def without_least_sram(answer, least_sram=False, **options):
    if least_sram:
        raise DeviceError("BAD_DATA", "what is least_sram?")
    return answer


@pytest.mark.slow
def test_a_healthy_compiler_passes_and_has_its_optional_methods_checked():
    stated = DeviceTolerance(steps=1, wide_steps=1, relative=0.2)
    device = Toolchain(lacks=taking("CONV_2D"), errors={"CONV_2D": 1}, tolerance=stated)
    with serve(device) as server:
        statuses = {check.name: check.status for check in conform(server.address).checks}
    assert {name for name in statuses if statuses[name] != "passed"} == {"capture"}
    assert statuses["capture"] == "skipped"
    assert {"compile", "host_operations"} <= statuses.keys()


@pytest.mark.parametrize(("steps", "status"), [(1, "failed"), (2, "passed")])
def test_results_may_be_off_by_the_stated_tolerance(steps, status):
    stated = DeviceTolerance(steps=steps, wide_steps=2, relative=1)
    device = WholeGraph(lacks=taking("CONV_2D"), errors={"CONV_2D": 2}, tolerance=stated)
    result = checked(device, "accepted_models_run")
    assert result.status == status
    if status == "failed":
        assert re.search(r"CONV_2D of qint8 .* also fails with CONV_2D of quint8$", result.message)


@pytest.mark.parametrize("name", ["verdicts", "options", "threads", "reply_ids"])
def test_a_failure_names_the_model_and_its_type(name):
    fault = "query_fails_on" if name == "verdicts" else "prepare_fails_on"
    result = checked(WholeGraph(lacks=taking("MUL"), **{fault: ["MUL"]}), name)
    assert result.status == "failed"
    assert re.match("MUL of float32 at rank 4: .*the compiler crashed", result.message)


def test_a_query_that_crashes_on_one_op_leaves_the_other_checks_their_sample():
    assert checked(WholeGraph(query_fails_on=["ADD"]), "statelessness").status == "passed"


@pytest.mark.parametrize("name", ["compile", "host_operations"])
def test_sound_optional_methods_pass(name):
    assert checked(Toolchain(), name).status == "passed"


@pytest.mark.parametrize(
    ("name", "words", "device"),
    [
        ("compile", "1 verdict for 2", Toolchain(lambda c, **_: replace(c, verdicts=[Verdict()]))),
        ("compile", "no file", Toolchain(lambda c, **_: replace(c, content=b""))),
        ("compile", "changes", Toolchain(lambda c, **_: replace(c, sram_bytes=len(c.content)))),
        ("compile", "what is least_sram", Toolchain(without_least_sram)),
        ("compile", "no model", TakingAnyFile()),
        ("host_operations", "1 verdict for 2", Toolchain(lambda v, **_: v[1:])),
        ("host_operations", "lacks", Toolchain(lambda v, **_: [Verdict([Reason("", "")])] * 2)),
        ("host_operations", "none", Toolchain(lambda v, **_: [Verdict([Reason("a", "b")])] * 2)),
    ],
)
def test_a_broken_optional_method_fails_its_check(name, words, device):
    result = checked(device, name)
    assert result.status == "failed"
    assert words in result.message
