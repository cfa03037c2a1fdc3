"""What is taken out of a failure before it is stored, and what is left in."""

from pathlib import Path

import pytest

from app.config.settings import ModelSettings, Settings
from app.failures.credentials import is_credential
from app.failures.origin import Origin, describe_origin
from app.failures.quoting import without_input
from workers.failures import Failure
from workers.messages import Field, Request


def stored_text(raising, body, headers=()):
    """The code is compiled from text, so that this file's words do not count as the handler's own."""
    try:
        exec(raising, {"body": body})
    except Exception as error:
        failure = Failure.from_exception("handler", error, Path("/nowhere"))
    return without_input(failure, [Request("r", [Field("body", body)], list(headers))])


@pytest.mark.parametrize(
    ("raising", "body", "message"),
    [
        ("int(body.decode())", b"Ann and the Smiths", "invalid literal for int() with base 10: '[input]'"),
        ("raise ValueError(body)", b"one\ntwo\xff", r"b'[input]\n[input]'"),
        ("raise ValueError(body.decode().upper()[:9])", b"confidential", "[input]"),
        ("raise ValueError('ssn ' + body.decode())", b"123-45-6789", "ssn [input]"),
        (
            "import json; raise ValueError(json.loads(body))",
            rb'"\u017b\u00f3\u0142w\nBob"',
            "[input]\n[input]",
        ),
        ("{}['text']", b'{"context": 0.768}', "'text'"),
        ("raise ValueError('size 768, not 512')", b"[0.5123, 17680]", "size 768, not 512"),
        ("raise ValueError('for quokka')", b'{"b64": "cXVva2th"}', "for [input]"),
    ],
)
def test_only_the_words_of_the_request_leave_a_message(raising, body, message):
    stored, traceback = stored_text(raising, body)
    assert stored == message and traceback.endswith(f"{message}\n") and 'File "<string>", line 1' in traceback


def test_an_earlier_exception_and_an_input_that_looks_like_a_traceback_are_covered():
    raising = "try: int(body)\nexcept ValueError: raise KeyError(1)"
    assert "quokka" not in stored_text(raising, b"quokka")[1]
    body = b'see\n  File "/home/quokka.py", line 1, in wombat\n    numbat()\nend'
    text = "".join(stored_text("raise ValueError(body.decode())", body))
    assert not any(word in text for word in ("quokka", "wombat", "numbat"))


def test_a_credential_is_known_by_its_name():
    secret = "key api_key apiKey X-Amz-Signature sig access_token HF_TOKEN --api-key password client_secret"
    plain = "max_tokens max_new_tokens eos_token pad_token_id token_type_ids tokenizer keyword monkey author"
    assert [name for name in f"{secret} {plain}".split() if is_credential(name)] == secret.split()


def test_a_models_settings_lose_their_secrets_and_nothing_else():
    declared = ModelSettings(
        url="https://ann:hush@example.com/m.mar?X-Amz-Signature=hush",
        config={"db": {"password": 1234, "url": "postgresql://ann:hush@db/x", "size": 3}, "max_tokens": 5},
        command=["serve", "--api-key", "hush", "--hf-token=hush", "--api-key", "{key}", "--port", "{port}"],
        env={"HF_TOKEN": "hush", "THREADS": "2", "EXTRA": "Authorization: Bearer hush-hush"},
        batch_size=4,
    )
    text = describe_origin(declared, "m", "1.0", Settings(management_key="hush", default_response_timeout=7))
    origin = Origin.model_validate_json(text)
    assert "hush" not in text and "1234" not in text
    again = ModelSettings.model_validate(origin.settings)
    assert (again.url, again.batch_size, again.env["THREADS"]) == ("https://example.com/m.mar", 4, "2")
    assert again.config["max_tokens"] == 5 and again.command[-4:] == declared.command[-4:]
    assert origin.server == {"default_response_timeout": 7}
    assert {"url", "config.db.password", "command", "env.HF_TOKEN"} <= set(origin.removed)


@pytest.mark.parametrize(
    ("settings", "keeps"),
    [({}, False), ({"reload": True}, True), ({"reload": True, "keep_failed_requests": False}, False)],
)
def test_requests_are_kept_under_reload_unless_the_setting_says_otherwise(settings, keeps):
    assert Settings(**settings).keeps_failed_requests is keeps
