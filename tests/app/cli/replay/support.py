"""One real server, whose models have failed in every way. It keeps running while they are replayed."""

from concurrent.futures import ThreadPoolExecutor

from typer.testing import CliRunner

from app.cli.relight import cli
from app.failures.store import Store
from tests.app.cli.commands import relight, write
from tests.support.server import Server, wait_for, write_mar

FAULTY = """
    import ctypes, time

    def predict(text: str):
        length = len(text)
        if text.startswith("raise"):
            raise ValueError(f"cannot read {text}")
        if text == "hang":
            time.sleep(600)
        if text == "segfault":
            ctypes.string_at(0)
        if text == "native":
            count(length)
        return {"length": length}

    def count(length):
        sum(range(10**13))
"""
FIXED = "def predict(text: str):\n    return {'length': len(text)}\n"
TOGETHER = """
    def handle(data, context):
        if data and len(data) > 1:
            raise RuntimeError("|".join(row["body"].decode() for row in data))
        return data and ["alone"]
"""
STREAMS = """
    import asyncio

    async def predict(text: str):
        for word in text.split():
            if word == "wait":
                await asyncio.sleep(600)
            yield f"{100 // len(word.strip('0'))};"
"""
CALLS = """
    import relight

    def predict(text: str):
        return relight.model("fine").predict(text=text)["missing"]
"""
HOSTILE = "raise \x1b[2J\x1b]0;title\x07 [bold red]x[/] '''\"\"\"\nimport os; os._exit(7)  # {0} \\"


class Failed(Server):
    """`ids` has each failure's id, by what caused it."""

    def __init__(self):
        super().__init__({"keep_failed_requests": True, "isolation": "process"})
        models = self.home / "models"
        handlers = {"faulty": FAULTY, "streams": STREAMS, "calls": CALLS, "fine": FIXED, "unkept": FAULTY}
        handlers["broken"] = "import absent_package\n" + FIXED
        write(models, {f"{name}/handler.py": source for name, source in handlers.items()})
        write(models, {"faulty/.env": "TOKEN=hunter2", "faulty/labels.txt": "a"})
        write(self.home, {"fixed/handler.py": FIXED})
        write_mar(self.store / "together.mar", TOGETHER, config={"batchSize": 3, "maxBatchDelay": 60_000})
        options = {"unkept": {"keep_failed_requests": False}}
        options |= {name: {"response_timeout": 1} for name in ("faulty", "streams")}
        self.settings["models"] = [{"url": str(models / name), **options.get(name, {})} for name in handlers]
        self.settings["models"].append({"url": "together.mar"})
        self.ids = {}

    def fail_all(self):
        for name, model, text in [
            ("raise", "faulty", HOSTILE),
            *((text, "faulty", text) for text in ("hang", "segfault", "native")),
            ("stream", "streams", "ab 0"),
            ("wait", "streams", "wait"),
            ("call", "calls", "x"),
            ("unkept", "unkept", "raise"),
        ]:
            headers = {"X-Request-ID": f"the-{name}", "Authorization": "Bearer hunter2"}
            try:
                self.client.post(f"/predictions/{model}", json={"text": text}, headers=headers)
            except Exception:
                assert name == "stream"  # It is cut off.
        with ThreadPoolExecutor(3) as clients:
            list(clients.map(lambda body: self.client.post("/predictions/together", content=body), "abc"))
        store = Store(self.state)
        wait_for(lambda: store.search().total == 10, "the failures to be stored")
        for each in store.search().failures:
            cause = each.client_request_ids[0].removeprefix("the-") if each.client_request_ids else each.model
            self.ids[cause] = each.id

    def invoke(self, *args):
        """`relight replay` in the test's own process, which is quicker, for what runs no model."""
        return CliRunner().invoke(cli, ["replay", *map(str, args), "--config", f"{self.root}/config.toml"])

    def relight(self, *args, **options):
        return relight(*args, "--config", self.root / "config.toml", cwd=self.home, **options)
