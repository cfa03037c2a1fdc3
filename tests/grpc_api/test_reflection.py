import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

INFERENCE = "org.pytorch.serve.grpc.inference.InferenceAPIsService"
EVERYWHERE = {"grpc.health.v1.Health", "grpc.reflection.v1.ServerReflection"}


def test_each_port_lists_its_own_services_and_describes_them(server):
    for channel, own in [
        (server.channel, {INFERENCE, "inference.GRPCInferenceService"}),
        (server.management_channel, {"org.pytorch.serve.grpc.management.ManagementAPIsService"}),
    ]:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert set(database.get_services()) == own | EVERYWHERE
        assert all(DescriptorPool(database).FindServiceByName(name).methods for name in own | EVERYWHERE)


def test_a_client_with_no_proto_files_can_predict(server):
    pool = DescriptorPool(ProtoReflectionDescriptorDatabase(server.channel))
    method = pool.FindServiceByName(INFERENCE).methods_by_name["Predictions"]
    request = GetMessageClass(method.input_type)(model_name="m", input={"echo": b"found"})
    reply = server.channel.unary_unary(f"/{INFERENCE}/Predictions")(request.SerializeToString())
    assert GetMessageClass(method.output_type).FromString(reply).prediction == b"found"


def test_an_unknown_symbol_is_not_found(server):
    with pytest.raises(KeyError):
        ProtoReflectionDescriptorDatabase(server.channel).FindFileContainingSymbol("no.Such")
