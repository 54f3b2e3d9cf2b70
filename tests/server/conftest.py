"""Servers, raw clients and credentials, all cleared away after each test."""

import re
import subprocess
import sys
import urllib.request
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import pytest
import trustme

from accelerator_server import SimulatedDevice, serve
from delegate import Device
from tests.server.talk import Gate, Talk


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def device(mocker):
    return mocker.Mock(spec=Device, wraps=SimulatedDevice())


@pytest.fixture
def gate(device, stack):
    device.execute.side_effect = gate = Gate()
    stack.callback(gate.open)
    return gate


@pytest.fixture
def start(device, stack):
    """Serves `device` in this process."""
    return lambda **options: stack.enter_context(serve(device, **options))


@pytest.fixture
def launch(stack):
    """Runs the command, and returns its process with the `address` that it printed."""

    def launch(*arguments, stderr=subprocess.PIPE, module="accelerator_server"):
        command = [sys.executable, "-m", module, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True)
        stack.enter_context(process)
        stack.callback(process.kill)
        process.address = process.stdout.readline().strip().removeprefix("listening on ")
        return process

    return launch


@pytest.fixture
def dial(stack):
    def dial(address, ca_file=None, options=()):
        target, options = address.split("://")[1], [("grpc.enable_http_proxy", 0), *options]
        if ca_file is None:
            return stack.enter_context(grpc.insecure_channel(target, options))
        credentials = grpc.ssl_channel_credentials(ca_file.read_bytes())
        return stack.enter_context(grpc.secure_channel(target, credentials, options))

    return dial


@pytest.fixture
def connect(dial, stack):
    def connect(server, token=None, **options):
        metadata = [("authorization", f"Bearer {token}")] if token else []
        talk = Talk(dial(server.address, **options), metadata)
        stack.callback(talk.close)
        return talk

    return connect


@pytest.fixture
def scrape():
    def scrape(url):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            lines = re.findall(r"^accelerator_(\S+) (\S+)$", page.read().decode(), re.MULTILINE)
        return {name: float(value) for name, value in lines}

    return scrape


@pytest.fixture
def keys(tmp_path):
    """Files for TLS on 127.0.0.1, and a token."""
    keys = SimpleNamespace(token="s3cr3t-t0ken", token_file=tmp_path / "token")
    keys.token_file.write_text(keys.token + "\n")
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    for name, blob in [
        ("ca", authority.cert_pem),
        ("cert", issued.cert_chain_pems[0]),
        ("key", issued.private_key_pem),
        ("other_key", authority.private_key_pem),
    ]:
        setattr(keys, name, tmp_path / f"{name}.pem")
        blob.write_to_path(getattr(keys, name))
    keys.options = {"tls_cert": keys.cert, "tls_key": keys.key, "token_file": keys.token_file}
    return keys
