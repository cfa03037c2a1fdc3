import subprocess
import sys

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2

from app.api.grpc import schema
from tests.app.api.grpc.support import PROTO_DIR
from tests.support.server import ROOT


def our_files(path):
    """Not the imported ones, which change with protoc's version."""
    files = FileDescriptorSet.FromString(path.read_bytes()).file
    return [file for file in files if not file.name.startswith("google/")]


def layout(message):
    return {
        (field.number, field.name, field.type, field.is_repeated): field.message_type
        and layout(field.message_type)
        for field in message.fields
    }


def test_the_descriptor_set_is_what_the_proto_files_compile_to(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts" / "compile_protos.py", tmp_path / "fresh"], check=True)
    assert our_files(PROTO_DIR / "services.binpb") == our_files(tmp_path / "fresh"), "run compile_protos.py"


@pytest.mark.parametrize("module", [service_pb2, health_pb2])
def test_standard_messages_have_the_fields_that_their_makers_give_them(module):
    (theirs,) = module.DESCRIPTOR.services_by_name.values()
    for method in schema.pool.FindServiceByName(theirs.full_name).methods:
        reference = theirs.methods_by_name[method.name]
        assert layout(method.input_type) == layout(reference.input_type)
        assert layout(method.output_type) == layout(reference.output_type)
