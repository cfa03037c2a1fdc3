from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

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


def test_a_method_is_a_symbol_and_an_unknown_one_is_not_found(server):
    asked = [
        ServerReflectionRequest(file_containing_symbol=name) for name in ("nothing", f"{INFERENCE}.Ping")
    ]
    unknown, method = ServerReflectionStub(server.channel).ServerReflectionInfo(iter(asked))
    assert unknown.error_response.error_code == 5
    assert b"inference.proto" in method.file_descriptor_response.file_descriptor_proto[0]
