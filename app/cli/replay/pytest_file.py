"""A failure as the source of a pytest test. All that came from outside goes in through `repr`."""

import os
import re
from pathlib import Path

from app.cli.replay.case import Case, NotTried, summary
from app.cli.replay.target import Target
from app.config.settings import ModelSettings
from app.sources.opener import target_of
from workers.messages import Request
from workers.placement.scan import read_source
from workers.spec import ModelSpec

MAX_INLINE_BYTES = 2000  # A larger body goes below the test.
_LINE_BYTES = 64
_NOT_IN_A_TEST = ("url", "isolation", "keep_failed_requests")

_TEMPLATE = '''"""Written by `relight replay --test`. It fails for as long as the model does."""

{imports}

MODEL = {model}
FAILURE = {failure!r}


def test_{name}():
    # In a process of its own, a hang or a crash fails the test and spares pytest.
    with Client(
        MODEL,
        isolation="process",
{options}    ) as client:
{body}'''
_SEND = """        responses = client.send(
{requests}        )
    for response in responses:
        # Refusing a bad request with a 4xx counts as a fix. Assert the right answer here too.
        assert response.status_code < 500, response.text
"""
_HAS_KEYS = """        assert response.status_code not in (401, 403), "Add the credentials: none are kept"
"""
_LOAD = """        assert client.get("/readyz").status_code == 200  # A load that fails has raised by now.
"""


def source_of(case: Case, target: Target, called: dict[str, ModelSettings], file: Path) -> str:
    """Raises NotTried."""
    model, requests = dict(target.model), case.batches[0].requests
    if "command" in model:
        raise NotTried("--test does not go with an engine's command, since relight.testing takes a target")
    where = model.get("url") or model.pop("handler" if ".py" in model.get("handler", "") else "weights", "")
    if not str(model.get("device", "cpu")).startswith(("auto", "cpu")):
        del model["device"]  # The test should run where there is no GPU.
    options = {key: repr(value) for key, value in model.items() if key not in _NOT_IN_A_TEST}
    if server := {key: value for key, value in target.server.items() if key not in ("isolation", "device")}:
        options["settings"] = repr(server)
    if called:
        others = (f"{name!r}: {_path(target_of(each), file)}" for name, each in called.items())
        options["models"] = f"{{{', '.join(others)}}}"
    large: list[bytes] = []
    body = _SEND.format(requests="".join(_request(each, large) for each in requests)) if requests else _LOAD
    body += _HAS_KEYS if case.batches[0].removed else ""
    names = ["Client", *(["Field"] if any(each.fields for each in requests) else [])]
    names += ["InSequence"] * any(each.sequence for each in requests) + ["Request"] * bool(requests)
    uses_path = (model_path := _path(where, file)).startswith("Path(") or "Path(" in options.get("models", "")
    source = _TEMPLATE.format(
        imports="from pathlib import Path\n\n" * uses_path
        + f"from relight.testing import {', '.join(names)}",
        model=model_path,
        failure=summary(case.failure, case.origin.folder)[:1000],
        name=re.sub(r"\W", "_", f"{case.failure.model:.60}_failure_{case.failure.id:.40}", flags=re.ASCII),
        # The keys are fields of `ModelSettings`, which has refused any other.
        options="".join(f"        {key}={value},\n" for key, value in options.items()),
        body=body,
    )
    for number, data in enumerate(large, 1):
        lines = (f"    {data[at : at + _LINE_BYTES]!r}\n" for at in range(0, len(data), _LINE_BYTES))
        source += f"\n\nDATA_{number} = (\n{''.join(lines)})\n"
    return source


def models_called_by(spec: ModelSpec) -> set[str]:
    """Those whose names its source spells out, as in `relight.model("name")`."""
    call = re.compile(rb"""(?:relight\.|(?<![\w.]))model\(\s*["']([\w.-]+)["']""")
    return {name.decode() for file in read_source(spec).files for name in call.findall(file.read_bytes())}


def _path(where: str, file: Path) -> str:
    """A model in the same project is found from the test's own place, so that both can be moved."""
    here, folder = Path.cwd(), Path(os.path.abspath(file)).parent
    if Path(where).is_relative_to(here) and folder.is_relative_to(here):
        return f"Path(__file__).parent / {os.path.relpath(where, folder)!r}"
    return repr(where)


def _request(request: Request, large: list[bytes]) -> str:
    lines = [f"id={request.id!r},", "fields=["]
    for name, data, content_type, filename in request.fields:
        if is_large := len(data) > MAX_INLINE_BYTES:
            large.append(data)
        shown = [repr(name), f"DATA_{len(large)}" if is_large else repr(data), repr(content_type)]
        lines.append(f"    Field({', '.join(shown + [repr(filename)] * bool(filename))}),")
    lines += ["],", "headers=[", *(f"    {header!r}," for header in request.headers), "],"]
    usual = Request("", [])
    for name in "envelope", "operation", "path", "sequence":
        if (value := getattr(request, name)) != getattr(usual, name):
            lines.append(f"{name}={value!r},")
    return "".join(f"            {line}\n" for line in ["Request(", *(f"    {each}" for each in lines), "),"])
