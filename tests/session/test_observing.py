"""What an app can see of its runs: the log, spans, and `Session.profile`."""

import asyncio
import json
import logging
import subprocess
import sys
import time

import numpy as np
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from delegate import ConfigError, Delegate, FallbackWarning, InputError, Session, fit
from delegate.testing import ModelBuilder
from tests.fitting import networks
from tests.planner.devices import chain
from tests.server.samples import X, eventually, relu_file
from tests.session.test_async import ONE, first, summing

TWO_PARTITIONS, ROW = chain("RELU", "TANH", "RELU"), X[np.newaxis]
SECRET = 987_654


@pytest.fixture
def spans(monkeypatch):
    """Gives the ended spans, of a provider that only this test sees."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer", provider.get_tracer)
    return exporter


def paths(exporter):
    """For each span, the names from its root down to it."""
    ended = {span.context.span_id: span for span in exporter.get_finished_spans()}

    def path(span):
        return (*(path(ended[span.parent.span_id]) if span.parent else ()), span.name)

    return [" > ".join(path(span)) for span in ended.values()]


def test_a_fallback_is_logged_and_has_its_time(accelerator, caplog):
    caplog.set_level(logging.INFO, "delegate")
    with Delegate(accelerator.address) as npu:
        session, start = Session(relu_file(), npu), time.time()
        accelerator.crash()
        with pytest.warns(FallbackWarning):
            session.run(X)
        assert start <= session.fallbacks[0].time <= time.time()
        accelerator.restart()
        npu.wait_for_device()
    records = [(r.levelname, r.getMessage()) for r in caplog.records if r.name == "delegate"]
    assert records[0][1].endswith("is ready, with 1 partition on reference")
    assert [level for level, _ in records] == ["INFO", "WARNING", "WARNING", "INFO"]
    assert "so the CPU stands in for 1 node" in records[2][1]


def test_the_log_is_silent_by_default_and_no_tracer_is_imported():
    program = """if True:
        import sys, delegate
        from delegate.log import log
        from tests.server.samples import X, relu_file
        delegate.Session(relu_file()).run(X)
        log.warning("a fallback")
        print("opentelemetry" in sys.modules)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("False\n", "")


@pytest.mark.parametrize("is_async", [False, True])
def test_a_run_is_a_span_whose_trace_reaches_the_server(accelerator, spans, is_async):
    with Delegate(accelerator.address, exclude="TANH") as npu:
        session = Session(TWO_PARTITIONS, npu)
        with trace.get_tracer("app").start_as_current_span("request"):
            asyncio.run(session.run_async(ROW)) if is_async else session.run(ROW)
    partition = "request > delegate.run > delegate.partition"
    on_the_device = [f"{partition} > accelerator.execute", partition]
    on_the_cpu = "request > delegate.run > delegate.cpu"
    wanted = [*on_the_device, on_the_cpu, *on_the_device, "request > delegate.run", "request"]
    assert paths(spans) == wanted
    assert len({span.context.trace_id for span in spans.get_finished_spans()}) == 1


def test_a_span_says_that_the_cpu_stood_in(accelerator, spans):
    accelerator.fail("execute", call=1)
    with Delegate(accelerator.address, exclude="TANH") as npu, pytest.warns(FallbackWarning):
        Session(TWO_PARTITIONS, npu).run(ROW)
    ended = spans.get_finished_spans()
    fallen = [span.name for span in ended if span.attributes.get("delegate.fell_back")]
    assert fallen == ["delegate.partition", "delegate.run"]
    assert ended[0].attributes["error.type"] == "OP_FAILED"


def test_no_value_goes_into_a_log_or_a_span(accelerator, spans, caplog):
    caplog.set_level(logging.DEBUG)
    builder = ModelBuilder()
    model = builder.build(builder.op("GATHER", X, builder.input("i", [1], np.int32)))
    with Delegate(accelerator.address) as npu, pytest.raises(InputError, match=r"987,?654"):
        Session(model, npu).run(np.int32([SECRET]))
    assert eventually(lambda: "request_failed" in caplog.text)
    told = [span.to_json() for span in spans.get_finished_spans()]
    told += [str(vars(record) | {"created": 0, "relativeCreated": 0}) for record in caplog.records]
    assert "InputError" in told[2]
    assert not any(form in text for text in told for form in (f" {SECRET}", f"{SECRET:,}"))


def test_a_profile_has_each_partition_transfer_and_cpu_node(accelerator):
    accelerator.delay("execute", 0.02)
    with Delegate(accelerator.address, exclude="TANH") as npu:
        measured = Session(TWO_PARTITIONS, npu).profile(ROW, runs=1)
    assert [(step.kind, step.nodes, step.op) for step in measured.steps] == [
        ("transfer", (0,), ""),
        ("partition", (0,), ""),
        ("cpu", (1,), "TANH"),
        ("transfer", (2,), ""),
        ("partition", (2,), ""),
    ]
    assert all(step.seconds >= 0.02 for step in measured.steps if step.kind == "partition")
    assert 0 < sum(step.seconds for step in measured.steps) <= measured.seconds
    assert json.loads(json.dumps(measured.to_dict()))["steps"][2]["op"] == "TANH"


def test_a_profile_names_the_source_s_nodes_and_writes_a_trace(npu, tmp_path):
    fitted = fit(networks.chain(2), npu, networks.normal(0, 20, 1, 16, 8, 8), io="float")
    measured = Session(fitted).profile(networks.normal(1, 1, 16, 8, 8))
    names = [step.name for step in measured.steps if step.op == "CONV_2D"]
    assert names == [
        node.name for node in Session(networks.chain(2)).plan.nodes if node.op == "Conv"
    ]
    assert all(name in str(measured) for name in names)
    measured.write_trace(tmp_path / "a.json")
    events = json.loads((tmp_path / "a.json").read_text())["traceEvents"]
    assert [event["name"] for event in events if "CONV" in event["name"]] == [
        f"CONV_2D {name}" for name in names
    ]
    ends = [event["ts"] + event["dur"] for event in events]
    assert ends == sorted(ends)


def test_a_node_s_name_stays_text_in_the_table():
    table = str(Session(relu_file(name="a\x1b[2J\nb")).profile(X))
    assert "\x1b" not in table
    assert len(table.splitlines()) == 4


def test_a_profile_leaves_the_state_and_shows_a_fallback(accelerator):
    with Delegate(accelerator.address) as npu:
        session = Session(summing(), npu)
        assert "partition" in {step.kind for step in session.profile(ONE).steps}
        accelerator.crash()
        with pytest.warns(FallbackWarning):
            kinds = {step.kind for step in session.profile(ONE).steps}
        assert kinds == {"cpu", "fallback"}
        accelerator.restart()
        assert first(session.run(ONE)) == 2
        with pytest.raises(ConfigError, match="runs must be 1 or more"):
            session.profile(ONE, runs=0)
