import itertools

from tests.app.metrics.exposition import Scrape
from tests.support.server import wait_for

# A request says what each version is to do. By default, a version answers "ok".
HANDLER = """
    import os, time
    from pathlib import Path
    from ts.handler_utils.utils import send_intermediate_predict_response
    from ts.utils.util import PredictionException

    def handle(data, context):
        if data is None:
            if Path(context.model_yaml_config.get("broken_while", "absent")).exists():
                raise OSError("no weights")
            return None
        order = (data[0]["body"] or {}).get(context.manifest["model"]["modelVersion"], {})
        while "until" in order and not Path(order["until"]).exists():
            time.sleep(0.01)
        for piece in order.get("pieces", []):
            send_intermediate_predict_response([piece], context.request_ids, "ok", 200, context)
        if "status" in order:
            raise PredictionException("no", order["status"])
        if "die" in order:
            os._exit(1)
        return [order.get("say", "ok").replace("ID", context.get_request_id(0))]
"""
_numbers = itertools.count()


def deploy(server, *configs):
    """Versions 1, 2 and so on of a new model."""
    name = f"r{next(_numbers)}"
    for version, config in enumerate(configs, 1):
        server.deploy(name, HANDLER, version=str(version), config=config)
    return name


def split(server, name, **body):
    return server.admin.put(f"/traffic/{name}", json=body).raise_for_status().json()


def traffic(server, name):
    return server.admin.get(f"/traffic/{name}").raise_for_status().json()


def compared(server, name, count):
    """The comparison, once that many copies have been dealt with."""

    def counted():
        found = traffic(server, name)["comparison"]
        return found["same"] + found["different"] + sum(found["not_compared"].values()) >= count and found

    return wait_for(counted, f"{count} comparisons")


def metric(server, metric_name, name, version, **labels):
    found = Scrape(server.client.get("/metrics").content)
    return found.value(metric_name, model_name=name, model_version=version, **labels)
