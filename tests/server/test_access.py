"""TLS, the token, and what may listen beyond loopback."""

import grpc
import pytest
from cryptography.hazmat.primitives import serialization
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from accelerator_server import serve
from delegate import ConfigError
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.device.wire.generated.accelerator_pb2_grpc import AcceleratorStub
from tests.server.talk import Talk, run_of


def listing(channel, metadata=()):
    call = AcceleratorStub(channel).ListDevices.future
    return call(pb.ListDevicesRequest(), metadata=metadata, timeout=60).code()


def test_tls_with_a_token(start, connect, dial, keys):
    server = start(**keys.options)
    assert server.address.startswith("grpcs://127.0.0.1:")
    talk = connect(server, keys.token, ca_file=keys.ca)
    assert talk.call(execute=run_of(talk.prepare())).HasField("executed")
    assert listing(dial(server.address)) == grpc.StatusCode.UNAVAILABLE  # in plain text


@pytest.mark.parametrize(
    "header", [None, "", "Bearer", "Bearer ", "Bearer wrong", "Bearer {}x", "Basic {}", "{}"]
)
def test_without_the_token_only_health_answers(start, dial, keys, device, header):
    channel = dial(start(token_file=keys.token_file).address)
    device.reset_mock()
    metadata = [] if header is None else [("authorization", header.format(keys.token))]
    talk = Talk(channel, metadata)
    assert talk.replies.code() == listing(channel, metadata) == grpc.StatusCode.UNAUTHENTICATED
    talk.close()
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        ProtoReflectionDescriptorDatabase(channel).get_services()
    assert device.method_calls == []
    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == reply.SERVING


@pytest.mark.parametrize(
    "content",
    [
        b"a+b/=",
        b"a+b/=\r\n",
        b"\n  a+b/= \n\n",
        "a+b/=\n".encode("utf-8-sig"),
        "a+b/=\r\n".encode("utf-16"),
    ],
)
def test_token_files_as_editors_save_them(start, dial, keys, content):
    keys.token_file.write_bytes(content)
    channel = dial(start(token_file=keys.token_file).address)
    assert listing(channel, [("authorization", "bearer a+b/=")]) == grpc.StatusCode.OK


@pytest.mark.parametrize(
    "content", [b"", b" \n", b"hush\nhush", b"hush hush", b"hush\xff", b"hush" * 2000]
)
def test_a_bad_token_file_is_named_and_not_shown(start, keys, content):
    keys.token_file.write_bytes(content)
    with pytest.raises(ConfigError, match="token must hold one token") as caught:
        start(token_file=keys.token_file)
    assert "hush" not in str(caught.value).partition("must hold")[2]


def test_bad_tls_files(start, keys, tmp_path):
    key, locked = (
        serialization.load_pem_private_key(keys.key.read_bytes(), None),
        tmp_path / "locked",
    )
    encryption = serialization.BestAvailableEncryption(b"password")
    locked.write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
    )
    for change, words in [
        ({"tls_key": None}, "needs both"),
        ({"tls_key": None, "tls_cert": None, "listen": "grpcs://127.0.0.1:0"}, "needs both"),
        ({"tls_key": keys.other_key}, "other_key.pem is not the PEM key"),
        ({"tls_key": locked}, "locked is encrypted"),
        ({"tls_cert": keys.key}, "key.pem holds no PEM certificate"),
        ({"tls_cert": tmp_path / "absent"}, "cannot read .*absent: No such file"),
        ({"token_file": tmp_path}, "cannot read .*: Is a directory"),
        ({"listen": "unix:socket"}, "TLS needs HOST:PORT"),
    ]:
        with pytest.raises(ConfigError, match=words):
            start(**{**keys.options, **change})


def test_beyond_loopback_needs_both(mocker, device, keys):
    server = mocker.patch("accelerator_server.rpc.server.Server")  # so nothing is ever bound
    for options in (
        {"listen": "0.0.0.0:0", "token_file": keys.token_file},
        {"listen": "0.0.0.0:0", "tls_cert": keys.cert, "tls_key": keys.key},
        {"metrics": "0.0.0.0:0", **keys.options},
    ):
        with pytest.raises(ConfigError, match="--insecure"):
            serve(device, **options)
    server.assert_not_called()
