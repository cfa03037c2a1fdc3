"""The native entry with no server around it, and requests for it."""

import json
import pickle

import httpx

from app.http import forms
from ts.context import Context
from workers.handling import diagnosis
from workers.handling.loading import load_entry
from workers.messages import Field, Reply, Request


def request(body=None, envelope=None, **fields):
    given = [Field(name, value.encode()) for name, value in fields.items()]
    if isinstance(body, bytes):
        return Request("id", [Field("body", body), *given], envelope=envelope)
    sent = (
        Field("body", b"") if body is None else Field("body", json.dumps(body).encode(), "application/json")
    )
    return Request("id", [sent, *given], envelope=envelope)


def tensors(parameters=None, **inputs):
    """Each input is its datatype, its shape and its data."""
    keys = "name", "datatype", "shape", "data"
    listed = [dict(zip(keys, (name, *each), strict=True)) for name, each in inputs.items()]
    return request({"inputs": listed, "parameters": parameters}, "v2")


class Worker:
    def __init__(self, spec):
        self.sent = []
        self._context = Context(spec.name, str(spec.model_dir), None, 1, None, "0", model_yaml_config={})
        self._context.system_properties["device"] = "cpu"
        self.entry = load_entry(
            spec, self._context, lambda error: diagnosis.from_exception(error, spec, "cpu")
        )

    def send(self, pieces):
        self.sent.append(pieces)

    def departed(self):
        return []

    def replies(self, *requests):
        """Prepared items go through pickle, as they do when they come from a helper."""
        items = [self.entry.prepare(self.entry.decode(each)) for each in requests]
        if self.entry.describe().prepares:
            items = pickle.loads(pickle.dumps(items))
        return list(map(self.entry.encode, self.entry.run(items, self._context, self)))

    def answers(self, *requests):
        """Each reply's JSON, or its status and message."""
        return [
            json.loads(each.body) if isinstance(each, Reply) else f"{each.status} {each.message}"
            for each in self.replies(*requests)
        ]

    def __call__(self, *body, **fields):
        return self.answers(request(*body, **fields))[0]


def unknown(name):
    return f"422 This model does not take the parameter {name!r}"


def sent(path="/predictions/m", **request):
    """What a worker gets when httpx posts this. The server's own parsers cut it into fields."""
    made = httpx.Request("POST", f"http://server{path}", **request)
    body, content_type = made.read(), made.headers.get("content-type", "")
    media_type = forms.media_type_of(content_type)
    is_form = body and media_type in forms.MEDIA_TYPES
    fields = forms.parse_form(body, content_type) if is_form else [Field("body", body, media_type)]
    headers = [(name.lower(), value) for name, value in made.headers.raw]
    envelope = {"/v1/": "v1", "/v2/": "v2"}.get(path[:4])
    return Request("id", fields + forms.parse_pairs(made.url.query), headers, envelope)
