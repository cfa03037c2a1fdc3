"""What does not go together. Every pair that is not here works, and has a row that shows it."""

from typing import NamedTuple

from tests.pairs.features import (
    FEATURES,
    adapter,
    agents,
    calls,
    continuous_batching,
    engine,
    helpers,
    low_priority,
    ranks,
    sequences,
    shadows,
    splits,
    warm_up,
)
from tests.pairs.kinds import (
    ASYNC,
    HUB,
    KINDS,
    NATIVE,
    WITH_A_FIRST_STAGE,
    hub_encoder,
    hub_generator,
    torchserve_async,
    vllm_archive,
)
from tests.pairs.protocols import (
    KSERVE,
    PROTOCOLS,
    another_model,
    huggingface,
    openai_completions,
    openai_embeddings,
    tei,
    workflow,
)

WITH_ONE_STAGE = [kind for kind in KINDS if kind not in (*WITH_A_FIRST_STAGE, *ASYNC, vllm_archive)]


class Refused(NamedTuple):
    """Any of `these` with any of `those` is refused, in a message that has both `names`."""

    these: list
    those: list
    names: tuple[str, str]


REFUSED = [
    # Ranks keep in step only if each gets the same calls in the same order.
    Refused([ranks], ASYNC, ("parallelType", "async")),
    # A step is defined by TorchServe's `context.stopping_criteria`, and has all live requests in one call.
    Refused([continuous_batching], NATIVE, ("continuousBatching", "native handler|async")),
    Refused([continuous_batching], [torchserve_async], ("continuousBatching", "asyncCommunication")),
    # Helpers run a first stage ahead of the model, for whole batches, in forks of one process.
    Refused([helpers], WITH_ONE_STAGE, ("preprocessWorkers", r"prepare|preprocess\b")),
    Refused([helpers], ASYNC, ("preprocessWorkers", "async")),
    Refused([helpers], [continuous_batching], ("preprocessWorkers", "continuousBatching")),
    Refused([helpers], [ranks], ("preprocessWorkers", "parallelType")),
    Refused([helpers], [sequences], ("preprocessWorkers", "sequenceBatching")),
    # An engine has its own processes, steps and API. A protocol is refused when a request comes by it.
    Refused([ranks], [vllm_archive], ("parallelType", "engine")),
    Refused([continuous_batching], [vllm_archive], ("continuousBatching", "engine")),
    Refused([helpers], [vllm_archive], ("preprocessWorkers", "engine")),
    Refused(KSERVE, [vllm_archive], ("KServe", "engine")),
    Refused([tei, huggingface], [vllm_archive], (r"(/embed|/hf/\w+|/) is not passed on", "engine")),
    # A sequence holds a place between its requests, which an online client might need.
    Refused([low_priority], [sequences], ("X-Priority|jobs", "sequenceBatching")),
    # A workflow is rolled out as a whole.
    Refused([splits, shadows], [workflow], ("version", "workflow")),
]

# Nobody can ask for one of each of these groups. Nor can anyone ask a kind for a task that it does not do.
MEANINGLESS = [
    (
        [calls, warm_up],
        HUB,
    ),  # It has none of the user's code or files. `another_model` calls it.
    ([engine], [kind for kind in KINDS if kind is not hub_encoder]),  # The others have no one-pass model.
    ([engine], [each for each in PROTOCOLS if not set(each.tasks) & set(hub_encoder.tasks)]),
    ([engine], [calls, warm_up, continuous_batching]),  # No hub encoder has these. See test_served_engine.py.
    # Only a hub model has these. No protocol knows of an adapter, and `agents` has routes of its own.
    ([adapter], [kind for kind in KINDS if kind is not hub_encoder]),
    ([adapter], [each for each in PROTOCOLS if each is not openai_embeddings]),
    ([agents], [kind for kind in KINDS if kind is not hub_generator]),
    ([agents], [each for each in PROTOCOLS if each is not openai_completions]),
    ([adapter, agents], [calls, warm_up, continuous_batching]),
    ([agents], [adapter, engine, helpers, ranks]),  # The rows of `hub_generator` show that it has none.
    ([calls], [vllm_archive]),  # It runs none of the user's code.
    ([sequences], [another_model]),  # A call has no way to name a sequence.
    ([workflow], HUB, [each for each in FEATURES if each.config]),  # The node has no model-config.yaml.
]
