"""The kinds of handler."""

from tests.pairs.axes import EMBEDDINGS, GENERATION, NO_TASK, RERANKING, Kind

KINDS = [
    torchserve_function := Kind("torchserve_function"),
    torchserve_class := Kind("torchserve_class"),
    torchserve_async := Kind("torchserve_async", config={"asyncCommunication": True}),
    untyped_batch := Kind("untyped_batch"),
    typed_batch := Kind("typed_batch"),
    typed_single := Kind("typed_single"),
    generator := Kind("generator", (NO_TASK, GENERATION)),
    async_function := Kind("async_function"),
    declared_task := Kind("declared_task", Kind.tasks[1:], names_its_task=True),
    class_with_prepare := Kind("class_with_prepare"),
    hub_encoder := Kind("hub_encoder", (EMBEDDINGS, RERANKING), hub=True, slow=True),
    hub_generator := Kind("hub_generator", (GENERATION,), hub=True, slow=True),
    vllm_archive := Kind("vllm_archive", (GENERATION, EMBEDDINGS, RERANKING), is_engine=True),
]

HUB = [kind for kind in KINDS if kind.hub]
NATIVE = [kind for kind in KINDS if not kind.name.startswith(("torchserve", "vllm"))]
ASYNC = [torchserve_async, async_function, hub_generator]
WITH_A_FIRST_STAGE = [torchserve_class, class_with_prepare, hub_encoder]
