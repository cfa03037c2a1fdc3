"""Snapshots: the registered models survive a restart."""

import json
import shutil

from tests.conformance.harness import Server, wait_for, write_mar

HANDLER = "def handle(data, context): return [context.manifest['model']['modelVersion']]"


def snapshots(server):
    return sorted((server.home / "logs" / "config").glob("*.cfg"))


def test_a_restart_restores_the_latest_snapshot_or_the_one_named():
    with Server({"job_queue_size": 7}, snapshots=True) as server:
        write_mar(server.store / "m1.mar", {"handler.py": HANDLER}, name="m")
        server.register("m1.mar", initial_workers=0, batch_size=2)
        earlier = wait_for(lambda: [p for p in snapshots(server) if "m1.mar" in p.read_text()], "a snapshot")[
            0
        ]
        earlier = shutil.copy(earlier, server.root)
        server.deploy("m", HANDLER, {"batch_size": 4, "max_batch_delay": 10}, version="2.0")
        server.management.put("/models/m/2.0/set-default")
        server.stop()

        # This file loses to the snapshot; it keeps a server that ignores snapshots off the default ports.
        shutil.copy(server.config_file, server.home / "config.properties")
        server.start(ts_config=False)
        restored = server.wait_ready("m")
        assert [restored[key] for key in ("modelVersion", "batchSize", "maxBatchDelay")] == ["2.0", 4, 10]
        assert server.predict("m").text == "2.0"
        assert server.describe("m/1.0")["workers"] == []
        server.stop()

        server.start(ts_config=earlier)
        (only,) = server.management.get("/models/m/all").json()
        assert (only["modelVersion"], only["batchSize"]) == ("1.0", 2)
        assert only["jobQueueStatus"]["remainingCapacity"] == 7
        server.stop()

        server.start()  # an ordinary --ts-config means a fresh start
        assert server.management.get("/models").json() == {"models": []}


def test_a_hand_written_model_snapshot_loads_and_ncs_writes_none():
    entry = {
        "defaultVersion": True,
        "marName": "m.mar",
        "minWorkers": 1,
        "maxWorkers": 5,
        "batchSize": 2,
        "maxBatchDelay": 10,
        "responseTimeout": 60,
    }
    snapshot = {"name": "startup.cfg", "modelCount": 1, "models": {"served": {"1.0": entry}}}
    server = Server({"model_snapshot": json.dumps(snapshot)})
    write_mar(server.store / "m.mar", {"handler.py": HANDLER})
    with server:
        description = server.wait_ready("served")
        assert [description[key] for key in ("maxWorkers", "batchSize", "responseTimeout")] == [5, 2, 60]
        assert server.predict("served").text == "1.0"
        server.stop()
        assert snapshots(server) == []
