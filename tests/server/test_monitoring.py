"""Logs and metrics."""

import json
import os
import socket
import subprocess
import sys

import grpc
import numpy as np
import pytest

from delegate import ConfigError
from tests.server.samples import eventually
from tests.server.talk import run_of

HOSTILE = 'x"}\n{"event": "forged"}\x1b[2J\u2028%s'


def test_the_log_is_json_in_which_text_stays_text_and_no_token_shows(launch, connect, keys, scrape):
    flags = ["--tls-cert", keys.cert, "--tls-key", keys.key, "--token-file", keys.token_file]
    process = launch(*flags, "--metrics", 0)
    metrics = process.stdout.readline().split()[-1]
    refused = connect(process, "wrong-t0ken", ca_file=keys.ca)
    assert refused.replies.code() == grpc.StatusCode.UNAUTHENTICATED
    talk = connect(process, keys.token, ca_file=keys.ca)
    talk.call(id=4, query={"device": HOSTILE})
    talk.close()
    assert eventually(lambda: scrape(metrics)["clients"] == 0)
    process.terminate()
    log = process.communicate(timeout=60)[1]
    lines = [json.loads(line) for line in log.splitlines()]
    assert [line["event"] for line in lines] == [
        *("listening", "unauthenticated", "stream_opened", "request_failed", "stream_ended"),
        "stopping",
    ]
    assert lines[3].items() >= {"client": 1, "id": 4, "code": "UNAVAILABLE_DEVICE"}.items()
    assert "forged" in lines[3]["message"]
    assert log.replace("\n", "").isprintable()
    assert "t0ken" not in log


@pytest.mark.slow
def test_a_log_that_nobody_reads_stalls_nobody(launch, connect):
    process = launch()
    talk = connect(process)
    for _ in range(400):  # far more than a pipe holds
        assert talk.call(query={"device": "\x00" * 200}).HasField("error")
    process.terminate()
    assert process.wait(60) == 0


def test_an_embedded_server_is_quiet(launch, connect):
    process = launch(os.getpid(), "127.0.0.1:0", "reference", module="accelerator_server.embedded")
    assert connect(process).call(query={"device": "other"}).HasField("error")
    process.terminate()
    assert process.communicate(timeout=60) == ("", "")


def test_metrics_follow_the_work_and_return_to_zero(start, connect, scrape):
    server = start(metrics=0)
    assert server.metrics_url.startswith("http://127.0.0.1:")
    talk = connect(server)
    talk.upload(np.ones(1000, np.float32))
    handle = talk.prepare()
    for number in (handle, handle, 99):
        talk.call(execute=run_of(number))
    wanted = {
        'requests_total{call="execute",code="NO_ERROR"}': 2,
        'requests_total{call="execute",code="BAD_STATE"}': 1,
        'request_seconds_count{call="execute"}': 3,
        "clients": 1,
        "models": 1,
        "constant_bytes": 4000,
    }
    assert scrape(server.metrics_url).items() >= wanted.items()
    assert scrape(server.metrics_url)["arena_bytes"] > 0
    talk.close()
    idle = dict.fromkeys(["clients", "models", "constant_bytes", "arena_bytes", "running"], 0)
    assert eventually(lambda: scrape(server.metrics_url).items() >= idle.items())


def test_a_metrics_port_in_use(start):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(ConfigError, match="cannot serve metrics on 127"),
    ):
        start(metrics=taken.getsockname()[1])


def test_prometheus_is_imported_only_on_request():
    code = "import sys, accelerator_server.command; sys.exit('prometheus_client' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
