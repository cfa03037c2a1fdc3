"""What every kind of handler does, in two stages. Each notes in a journal which process did it."""

import json

from answers import answer
from given import BUILD, CALLEE, JOURNAL, TASK  # The test writes this module.

import relight

# Placement would give every handler a process if it saw this import.
os = __builtins__["__import__"]("os")


class AskedToFail(Exception):
    pass


def note(stage, *questions):
    with open(JOURNAL, "a") as journal:
        journal.write(json.dumps([stage, BUILD, os.getpid(), questions]) + "\n")


def prepare(question):
    note("prepare", question)
    return relight.model(CALLEE).predict(text=question) if CALLEE else question


async def prepare_async(question):
    note("prepare", question)
    return await relight.model(CALLEE).apredict(text=question) if CALLEE else question


def run(question):
    note("run", question)
    if question == "qfailure" or question == "qfailure"[::-1]:
        raise AskedToFail
    return answer(TASK, BUILD, question)


def read(body):
    """For the kinds that get a request's body as it came: its question, and a function to shape the reply."""
    if isinstance(body, bytes | bytearray):
        body = json.loads(body) if body.startswith(b"{") else body.decode()
    match body:
        case {"data": file, "task": _}:
            return read(file)
        case {"instances": [{"query": question}]}:
            return question, lambda result: {"predictions": [result]}
        case {"inputs": [{"datatype": "BYTES", "data": [question]}]}:
            output = {"name": "output_0", "datatype": "BYTES", "shape": [1]}
            return question, lambda result: {"outputs": [output | {"data": [result]}]}
        case {"inputs": [question]}:
            return question, lambda result: [result]
        case {"query": question} | {"prompt": question} | {"inputs": question} | str(question):
            return question, lambda result: result
    raise ValueError(f"cannot read {body!r}")


def prepare_body(body):
    return body, prepare(read(body)[0])


def run_body(body, prepared):
    return read(body)[1](run(prepared))


def body_of(row):
    return row.get("body") or row["data"]


note("import")
