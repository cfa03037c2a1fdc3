"""The messages and services of proto/, as scripts/compile_protos.py compiled them.

Generated modules would tie us to one version of protobuf, and would claim names in its default pool
that tritonclient or a handler's own generated modules need.
"""

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message = Any  # The classes are made at run time.
Fields = dict[str, Any]  # What a message is built from: a nested one is a dict too.

_DESCRIPTORS = Path(__file__).with_name("proto") / "services.binpb"

pool = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_DESCRIPTORS.read_bytes()).file:
    pool.AddSerializedFile(_file.SerializeToString())


def message_class(full_name: str) -> Any:
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(full_name))
