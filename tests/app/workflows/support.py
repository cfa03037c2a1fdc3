"""A model and functions that do as the request says, and archives of them."""

import json
import textwrap
import zipfile

# The request is JSON. Its entry under a node's name is that node's orders.
NODES = """
    import json, os, time
    from ts.handler_utils.utils import send_intermediate_predict_response
    from ts.utils.util import PredictionException

    def obey(data, context):
        if data is None:
            return None
        return [one(row, index, context, len(data)) for index, row in enumerate(data)]

    def one(row, index, context, batch):
        job = row["body"] if isinstance(row["body"], dict) else json.loads(row["body"])
        node = context.model_name.rpartition("__")[2]
        orders = job.get(node, {})
        if "log" in orders:
            with open(orders["log"], "a") as log:
                print(context.get_request_id(index), file=log)
        while "gate" in orders and not os.path.exists(orders["gate"]):
            if context.client_disconnected(index):
                open(orders["gate"] + ".left", "w").close()
                break
            time.sleep(0.01)
        if "touch" in orders:
            open(orders["touch"], "w").close()
        if "raise" in orders:
            raise KeyError("a secret")
        if "refuse" in orders:
            raise PredictionException("no such customer", orders["refuse"])
        if "status" in orders:
            context.set_response_status(orders["status"], "", index)
        if "type" in orders:
            context.set_response_content_type(index, orders["type"])
        for piece in orders.get("stream", []):
            send_intermediate_predict_response([piece], context.request_ids, "", 200, context)
        if "late_status" in orders:
            context.set_response_status(orders["late_status"], "", index)
        if "hex" in orders:
            return bytes.fromhex(orders["hex"])
        return orders.get("say", {**job, "path": [*job.get("path", []), node], "batch": batch})

    handle = first = left = right = last = obey
"""

CHAIN = "{models: {model: {url: model.mar}}, dag: {first: [model], model: [last]}}"


def write_war(path, spec, functions=NODES):
    manifest = {"workflow": {"workflowName": path.stem, "specFile": "spec.yaml", "handler": "steps.py"}}
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("WAR-INF/MANIFEST.json", json.dumps(manifest))
        archive.writestr("spec.yaml", textwrap.dedent(spec))
        archive.writestr("steps.py", textwrap.dedent(functions))


def register(server, url, **params):
    return server.admin.post("/workflows", params={"url": url, **params})


def deploy(server, name, spec, **params):
    write_war(server.store / f"{name}.war", spec)
    response = register(server, f"{name}.war", **params)
    assert response.status_code == 200, response.text


def run(server, name, **orders):
    return server.client.post(f"/wfpredict/{name}", content=json.dumps(orders, default=str))


def message(response, status):
    assert response.status_code == status, response.text
    return response.json()["message"]
