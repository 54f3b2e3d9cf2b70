"""TLS, the token and the compile options, from the client's side."""

import grpc
import pytest
import trustme

from accelerator_server import SimulatedDevice, serve
from accelerator_server.rpc.auth import TokenCheck
from delegate import ConfigError, Delegate, DeviceError, Session
from delegate.device.client.credentials import Credentials
from tests.server.samples import X, relu_file

TOKEN = "s3cr3t-t0ken"


@pytest.fixture
def token_file(tmp_path, monkeypatch):
    monkeypatch.delenv("DELEGATE_TOKEN", raising=False)
    (tmp_path / "token").write_text(TOKEN)
    return tmp_path / "token"


def test_tls_with_a_token_from_the_environment(tmp_path, token_file, monkeypatch):
    authority, pem, ca = trustme.CA(), tmp_path / "server.pem", tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca)
    monkeypatch.setenv("DELEGATE_TOKEN", f"{TOKEN}\n")
    with serve(SimulatedDevice(), tls_cert=pem, tls_key=pem, token_file=token_file) as server:
        with Delegate(server.address, ca_file=ca, require_full=True, on_error="raise") as npu:
            assert Session(relu_file(), npu).run(X)["y"].tolist() == [0, 0, 0.5, 2]
            assert TOKEN not in repr([npu, vars(npu), vars(npu._link)])
        with pytest.raises(DeviceError, match="UNAVAILABLE_DEVICE"):
            Delegate(server.address)


@pytest.mark.parametrize(("token", "words"), [(None, "needs a token"), (TOKEN * 2, "refused")])
def test_a_refused_token_is_an_error(token_file, token, words):
    server = serve(SimulatedDevice(), token_file=token_file)
    with server, pytest.raises(DeviceError, match=words) as caught:
        Delegate(server.address, token=token)
    assert TOKEN not in repr(caught.value)


def test_a_token_refused_later_does_not_fall_back(token_file, tmp_path):
    first = serve(SimulatedDevice(), token_file=token_file)
    with first, Delegate(first.address, token=TOKEN) as npu:
        session = Session(relu_file(), npu)
        first.close()
        token_file.write_text("another")
        with serve(SimulatedDevice(), listen=first.address, token_file=token_file):
            for _ in range(2):
                with pytest.raises(DeviceError, match="refused the token"):
                    session.run(X)
    assert not session.fallbacks


def test_a_server_that_quotes_the_token(token_file, monkeypatch):
    def quote(self, requests, context):
        context.abort(grpc.StatusCode.INTERNAL, f"bad header Bearer {TOKEN}!")

    monkeypatch.setattr(TokenCheck, "_refuse", quote)
    token_file.write_text("another")
    server = serve(SimulatedDevice(), token_file=token_file)
    with server, pytest.raises(DeviceError, match=r"Bearer \*\*\*!"):
        Delegate(server.address, token=TOKEN)


def test_no_token_goes_in_clear_beyond_loopback(monkeypatch):
    """Credentials open no connection."""
    monkeypatch.setenv("DELEGATE_TOKEN", TOKEN)
    for address in ("grpc://[::1]:1", "grpc://localhost:1", "unix:/s", "grpcs://npu.invalid:1"):
        assert Credentials(address).metadata == (("authorization", f"Bearer {TOKEN}"),)
    assert Credentials("grpc://npu.invalid:1").metadata == ()
    with pytest.raises(ConfigError, match="in clear") as caught:
        Credentials("grpc://npu.invalid:1", TOKEN)
    assert TOKEN not in str(caught.value)


@pytest.mark.parametrize("token", [f"{TOKEN} 2", f"{TOKEN}é", TOKEN.encode(), TOKEN * 1000])
def test_a_token_that_no_header_can_hold(accelerator, token):
    with pytest.raises(ConfigError, match="printable ASCII") as caught:
        Delegate(accelerator.address, token=token)
    assert TOKEN not in str(caught.value)


def test_a_bad_ca_file(token_file):
    with pytest.raises(ConfigError, match="holds no PEM certificate"):
        Credentials("grpcs://localhost:1", ca_file=str(token_file))
    with pytest.raises(ConfigError, match="cannot read"):
        Credentials("grpcs://localhost:1", ca_file=f"{token_file}.gone")
    with pytest.raises(ConfigError, match="has no TLS"):
        Credentials("grpc://localhost:1", ca_file=str(token_file))


@pytest.mark.parametrize(("command", "status"), [("run", 0), ("explain", 3), ("estimate", 3)])
def test_flags_reach_the_device_and_only_run_falls_back(
    accelerator, tmp_path, cli, command, status
):
    (path := tmp_path / "m.tflite").write_bytes(relu_file())
    flags = ["--device", accelerator.address, "--preference=low_power", "--priority=high"]
    accelerator.fail("supported_operations")
    found, _, err = cli(command, path, *flags)
    assert found == status
    assert err.startswith("error: " if status else "warning: ")
    (call,) = accelerator.calls("supported_operations")
    assert call.options == {"preference": "low_power", "priority": "high"}
