"""The committed stubs hold the protocol that the .proto file has."""

import subprocess
import sys
from pathlib import Path

from google.protobuf import descriptor_pb2

from delegate.device.wire.generated import accelerator_pb2

ROOT = Path(__file__).parents[3]
GENERATED = "delegate/device/wire/generated"


def test_the_stubs_are_up_to_date(tmp_path):
    """The text is that of the oldest protoc that we support, so the descriptors are compared."""
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{GENERATED}=protos"]
    output = f"--descriptor_set_out={tmp_path / 'set'}"
    subprocess.run([*protoc, output, f"{GENERATED}/accelerator.proto"], cwd=ROOT, check=True)
    (fresh,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    pending = list(fresh.message_type)
    for message in pending:
        pending += message.nested_type
        for field in message.field:
            field.ClearField("json_name")  # the stubs leave it out
    assert fresh.SerializeToString() == accelerator_pb2.DESCRIPTOR.serialized_pb, (
        "run `make generated`"
    )
