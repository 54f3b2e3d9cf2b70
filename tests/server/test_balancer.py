"""Replicas behind the shipped nginx configuration, and a Delegate whose stream is retired."""

import os
import shutil
import socket
import subprocess
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

from delegate import Delegate, Session
from delegate.testing import ModelBuilder
from tests.ops.cases.control import running_sum
from tests.server.samples import eventually
from tests.server.talk import run_of
from tests.support.data import ROOT, lacking
from tests.support.litert import LiteRt

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/local/sbin:/usr/sbin")
RUNS = 'requests_total{call="execute",code="NO_ERROR"}'
WIDTH = 50_000  # so that a stream's requests soon pass nginx's default limit on a body


@pytest.fixture
def balance(stack, keys, tmp_path):
    """Runs deploy/nginx.conf, with nothing changed but its ports."""
    if NGINX is None:
        lacking("nginx is not installed; .ci/run installs it from Debian")

    def balance(replicas):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        ports = [port, *(replica.address.split(":")[2] for replica in replicas)]
        parts = (ROOT / "deploy" / "nginx.conf").read_text().split("127.0.0.1:5005")
        assert len(parts) == 4
        text = "".join(f"127.0.0.1:{ports[int(part[0])]}{part[1:]}" for part in parts[1:])
        (tmp_path / "nginx.conf").write_text(parts[0] + text)
        process = stack.enter_context(subprocess.Popen([NGINX, "-p", tmp_path, "-c", "nginx.conf"]))
        stack.callback(process.terminate)
        assert eventually(lambda: (tmp_path / "nginx.pid").exists() or process.poll())
        assert process.poll() is None
        return SimpleNamespace(address=f"grpcs://127.0.0.1:{port}")

    return balance


@pytest.fixture
def stream(stack, keys):
    """Opens a stateful session, and returns a function that checks its next runs against LiteRT."""
    builder = ModelBuilder()
    x = builder.input("x", [WIDTH])
    model = builder.build(running_sum(builder, x)[1])
    oracle, rng = LiteRt(model), np.random.default_rng(0)

    def stream(address, **options):
        npu = Delegate(address, token=keys.token, ca_file=keys.ca, **options)
        session = Session(model, stack.enter_context(npu))

        def step(count=1):
            for _ in range(count):
                x = rng.standard_normal(WIDTH, np.float32)
                (got,) = session.run(x).values()
                np.testing.assert_array_equal(got, oracle.run([x])[0])

        return session, step

    return stream


def test_tokens_and_orderly_ends_pass_through_the_balancer(start, balance, connect, keys):
    replicas = [start(token_file=keys.token_file, limits={"idle_seconds": 1}) for _ in range(2)]
    front = balance(replicas)
    stranger = connect(front, ca_file=keys.ca)
    assert stranger.replies.code() == grpc.StatusCode.UNAUTHENTICATED
    talk = connect(front, keys.token, ca_file=keys.ca)
    assert talk.upload(np.ones(2**20, np.float32)).HasField("done")
    assert talk.call(execute=run_of(talk.prepare())).HasField("executed")
    assert talk.replies.code() == grpc.StatusCode.OK


@pytest.mark.filterwarnings("ignore:.*DEAD_OBJECT")
def test_a_stateful_model_streams_while_its_replica_is_killed(
    launch, balance, stream, keys, scrape
):
    replicas = [launch("--token-file", keys.token_file, "--metrics", 0) for _ in range(2)]
    urls = {replica: replica.stdout.readline().split()[-1] for replica in replicas}
    session, step = stream(balance(replicas).address)
    step(10)
    survivor, victim = sorted(replicas, key=lambda replica: scrape(urls[replica]).get(RUNS, 0))
    assert (scrape(urls[victim])[RUNS], scrape(urls[survivor]).get(RUNS)) == (10, None)
    victim.kill()
    assert eventually(lambda: step() or RUNS in scrape(urls[survivor]))
    fallbacks, runs = len(session.fallbacks), scrape(urls[survivor])[RUNS]
    step(10)
    assert (len(session.fallbacks), scrape(urls[survivor])[RUNS]) == (fallbacks, runs + 10)


@pytest.mark.parametrize("balanced", [False, True])
def test_a_client_that_wakes_replays_without_a_fallback(
    request, start, stream, keys, device, balanced
):
    limits = {"idle_seconds": 0.3}
    if balanced:
        replicas = [start(token_file=keys.token_file, limits=limits) for _ in range(2)]
        server = request.getfixturevalue("balance")(replicas)
    else:
        server = start(**keys.options, limits=limits)
    session, step = stream(server.address)
    for _ in range(2):
        step(2)
        assert eventually(lambda: device.release.call_count == device.prepare.call_count)
    step(2)
    assert (list(session.fallbacks), device.execute.call_count) == ([], 6)
    assert device.prepare.call_count >= 3
