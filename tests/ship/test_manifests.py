"""deploy/ against its schemas. `test_image.py` runs the pods' commands."""

import ast
import json
import re
import tomllib
from importlib.resources import files

import jsonschema
import pytest
import yaml

from tests.ship.tools import uv
from tests.support.server import ROOT
from workers.manager import JOIN_TIMEOUT_S

KUBERNETES = ROOT / "deploy/kubernetes"
OLDEST, NEWEST = "1.30", "1.37"
KSERVE = "kserve==0.21.0"


def load(file):
    return yaml.safe_load(file.read_text())


def test_the_grace_period_outlasts_the_drain():
    pod = load(KUBERNETES / "deployment.yaml")["spec"]["template"]["spec"]
    _, pause_s = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    drain_s = tomllib.loads((KUBERNETES / "config.toml").read_text())["shutdown_timeout"]
    assert pod["terminationGracePeriodSeconds"] > int(pause_s) + drain_s + 1 + JOIN_TIMEOUT_S


@pytest.mark.slow
@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_the_manifests_fit_kubernetes_schemas(version):
    from kubernetes_validate import validate

    for name in load(KUBERNETES / "kustomization.yaml")["resources"]:
        assert validate(load(KUBERNETES / name), version, strict=True) == version


@pytest.mark.slow
def test_the_serving_runtime_fits_kserves_schema(tmp_path):
    uv("pip", "install", "--no-deps", "--target", tmp_path, KSERVE)  # Its pins clash with ours.
    validator = jsonschema.Draft202012Validator(serving_runtime_schema(tmp_path / "kserve/models"))
    runtime = load(ROOT / "deploy/kserve/runtime.yaml")
    validator.validate(runtime)
    for part in (runtime["spec"]["supportedModelFormats"][0], runtime["spec"]["containers"][0]):
        part["misspelt"] = True
    assert len(list(validator.iter_errors(runtime))) == 2


def serving_runtime_schema(models):
    """KServe publishes no schema in a package, but its SDK's classes are generated from one."""
    schemas = files("kubernetes_validate") / f"kubernetes-json-schema/v{NEWEST}.0-local-strict"
    core = json.loads((schemas / "_definitions.json").read_text())["$defs"]
    classes = {
        node.name: node
        for file in models.glob("v1alpha1_*.py")
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.ClassDef)
    }

    def schema(kind):
        if plain := {"str": "string", "bool": "boolean", "int": "integer"}.get(kind):
            return {"type": plain}
        if match := re.fullmatch(r"list\[(.+)\]", kind):
            return {"type": "array", "items": schema(match[1])}
        if match := re.fullmatch(r"dict\(str, (.+)\)", kind):
            return {"type": "object", "additionalProperties": schema(match[1])}
        if kind not in classes:
            return {
                "$ref": "#/$defs/" + next((name for name in core if name.endswith(f".v1.{kind[2:]}")), kind)
            }
        types, names = (ast.literal_eval(n.value) for n in classes[kind].body if isinstance(n, ast.Assign))
        fields = {names[field]: schema(inner) for field, inner in types.items()}
        return {"type": "object", "properties": fields, "additionalProperties": False}

    return {"$defs": core, **schema("V1alpha1ServingRuntime")}
