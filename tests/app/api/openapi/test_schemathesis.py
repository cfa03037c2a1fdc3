"""Generated requests, valid and not, against a real server: its answers must fit its description."""

import re

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.support.server import KEY, write_mar

pytestmark = pytest.mark.slow

ACCEPTS_ANYTHING = "def handle(data, context):\n    return data and [{'rows': len(data)}] * len(data)"
EXAMPLES = 25
# Generated values of these are replaced, so that nothing is fetched or imported and few workers start.
SAFE = {"url": "spare.mar", "handler": "handler.py", "initial_workers": 1, "min_worker": 1, "max_worker": 2}
SAFE["max_batch_delay"] = 1  # A model would wait out a generated delay of hours.


def make_safe(case, real_model):
    for values in case.query, case.body:
        if isinstance(values, dict):
            values.update({name: SAFE[name] for name in SAFE.keys() & values.keys()})
    if real_model and case.operation.label == "POST /models":
        case.query = {**(case.query or {}), "url": SAFE["url"], "runtime": "python"}
    elif real_model:
        real = {"model_name": "m", "model_version": "1.0"}
        case.path_parameters = {
            name: real.get(name, value) for name, value in (case.path_parameters or {}).items()
        }


def test_every_answer_fits_the_description(server):
    import requests
    import schemathesis  # Here, since only the dev extra has it.

    write_mar(server.store / "spare.mar", ACCEPTS_ANYTHING)
    schema = schemathesis.openapi.from_dict(server.client.get("/openapi.json").json())
    schema.validate()
    operations = [result.ok() for result in schema.get_all_operations()]
    names = ["status_code", "content_type", "response_headers", "response_schema"]
    checks = [getattr(schemathesis.checks, f"{name}_conformance") for name in names]
    checks.append(schemathesis.checks.not_a_server_error)
    succeeded = set()

    with requests.Session() as session:
        session.trust_env = False
        for operation in operations:
            if server.admin.get("/models/m").status_code == 404:
                server.deploy("m", ACCEPTS_ANYTHING)
            cases = st.one_of(
                operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode
            )

            @settings(
                max_examples=EXAMPLES,
                derandomize=True,
                database=None,
                deadline=None,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            )
            @given(cases, st.booleans())
            def check(case, absent_model):
                make_safe(case, not absent_model)
                headers = {"Authorization": f"Bearer {KEY}"}
                response = case.call(server.url, session, headers, allow_redirects=False, timeout=60)
                case.validate_response(response, checks=checks)
                if response.status_code < 300:
                    succeeded.add(case.operation.label)

            check()

    assert succeeded >= {
        "POST /predictions/{model_name}",
        "GET /models/{model_name}",
        "POST /models",
        "GET /metrics",
        "POST /v1/models/{model_name}:predict",
        "POST /v2/models/{model_name}/infer",
        "GET /v2/models/{model_name}",
    }
    # Hypothesis draws strings from our source, so a warning may quote these words as a parameter's name.
    assert not re.findall(r"^\S+ ERROR .*Failed to answer.*", server.log, re.MULTILINE)
