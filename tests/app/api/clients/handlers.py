"""Small handlers of a user's own, one for each task that they declare."""

from tests.support.server import Server, write_mar

# Each word of the last message comes back in capitals. Some words misbehave.
TALK = """
    import json, os, pathlib, time
    from ts.handler_utils.utils import send_intermediate_predict_response
    from ts.utils.util import PredictionException

    def handle(data, context):
        if not data:
            return None
        asked = data[0]["body"]
        words = (asked["messages"][-1]["content"] if "messages" in asked else asked["prompt"]).split()
        if words == ["echo"]:
            return [json.dumps(asked)]
        if asked.get("max_new_tokens", 0) > 100:
            raise PredictionException("max_new_tokens can be at most 100", 400)
        kept = words[: asked.get("max_new_tokens")]
        for word in kept:
            if word == "fail":
                raise ValueError("a secret")
            if word.startswith("wait:"):
                pathlib.Path(word[5:], "started").touch()
                while not context.client_disconnected(0):
                    time.sleep(0.01)
                pathlib.Path(word[5:], "left").touch()
            piece = [{"text": word.upper() + " "}]
            send_intermediate_predict_response(piece, context.request_ids, "", 200, context)
        reason = "stop" if kept == words else "length"
        usage = {"prompt_tokens": len(words), "completion_tokens": len(kept)}
        return [{"text": "", "finish_reason": reason, **usage}]
"""
# It streams bare bytes, which cut a character in two.
BYTES = """
    from ts.handler_utils.utils import send_intermediate_predict_response

    def handle(data, context):
        if data:
            send_intermediate_predict_response([b"caf\\xc3"], context.request_ids, "", 200, context)
            return [b"\\xa9"]
"""
EMBED = """
    def handle(data, context):
        if not data:
            return None
        texts = data[0]["body"]["inputs"]
        context.set_response_header(0, "x-input-tokens", str(sum(map(len, texts))))
        if texts == ["wrong"]:
            return [{"not": "vectors"}]
        if texts == ["teapot"]:
            context.set_response_status(418, "", 0)
            return ["short and stout"]
        if texts[0] == "wide":
            return [[[1 / 3] * 1024] * len(texts)]
        return [[[3.0 * text.count("a"), 4.0 * text.count("b")] for text in texts]]
"""
RANK = """
    def handle(data, context):
        asked = data and data[0]["body"]
        return data and [[document.count(asked["query"]) * 2 - 1 for document in asked["documents"]]]
"""
HEAR = """
    def handle(data, context):
        if not data:
            return None
        row = {name: bytes(value).decode() for name, value in data[0].items()}
        text = " ".join(row[name] for name in ("data", "language") if name in row)
        context.set_response_header(0, "x-audio-seconds", "3661.5")
        if "return_timestamps" not in row or text == "untimed":
            return [text]
        return [{"text": text, "chunks": [{"text": f" {text}\\n\\n--> x", "timestamp": [0.25, 3661.5]}]}]
"""
LABEL = """
    def handle(data, context):
        return data and [{"dull": 0.25, "good": 0.75}]
"""
# It answers with the request that it was given.
MIRROR = """
    import json

    def handle(data, context):
        return data and [json.dumps(data[0]["body"], sort_keys=True)]
"""
DETECT = """
    def handle(data, context):
        box = data and {"xmin": 0, "ymin": 0, "xmax": len(data[0]["data"]), "ymax": 1}
        return data and [[{"label": "cat", "score": float(data[0].get("threshold", 1)), "box": box}]]
"""


def serving(settings=None, **models):
    """A server whose `models` are given as (task, source)."""
    server = Server({"default_workers_per_model": 1, "isolation": "thread", **(settings or {})})
    for name, (task, source) in models.items():
        write_mar(server.store / f"{name}.mar", source, config={"task": task} if task else None)
    return server
