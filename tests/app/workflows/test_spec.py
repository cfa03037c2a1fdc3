"""The YAML spec, as people write and save it."""

import pytest
import yaml

from app.archives.manifest import read_yaml
from app.workflows.spec import MAX_NODES, InvalidWorkflow, parse_spec

SPEC = """\
models:
  timeout-ms: 2000
  double:
    url: double.mar
    retry-attempts: 2
dag:
  prepare: [double, merge]
  double: [merge]
"""


def parse(text, **options):
    return parse_spec(yaml.safe_load(text), **options)


def test_the_graph_and_each_nodes_options():
    spec = parse(SPEC)
    found = [
        (n.name, n.url, n.parents, n.options.timeout_ms, n.options.retry_attempts)
        for n in spec.nodes.values()
    ]
    assert found == [
        ("prepare", None, (), 2000, 0),
        ("double", "double.mar", ("prepare",), 2000, 2),
        ("merge", None, ("prepare", "double"), 2000, 0),
    ]
    assert (spec.start.name, spec.leaves, spec.warnings) == ("prepare", ["merge"], [])


@pytest.mark.parametrize(
    "saved",
    [
        SPEC.replace("\n", " \r\n").encode("utf-8-sig"),
        SPEC.encode("utf-16"),
        SPEC.replace("2000", '"2000"').replace("double.mar", "' double.mar'").encode(),
        SPEC.replace("[merge]", "merge\n  merge:").encode(),
        SPEC.replace("[merge]", "[merge, merge]").replace(":", " :").encode(),
    ],
)
def test_other_spellings_mean_the_same(tmp_path, saved):
    (tmp_path / "spec.yaml").write_bytes(saved)
    assert parse_spec(read_yaml(tmp_path / "spec.yaml")) == parse(SPEC)


def test_a_default_reaches_only_the_models_below_it_and_says_so():
    spec = parse("{models: {a: {url: a.mar}, batch-size: 8, b: {url: b.mar}}, dag: {a: [b]}}")
    assert [node.options.batch_size for node in spec.nodes.values()] == [None, 8]
    assert spec.warnings == ["models.batch-size does not apply to a, which is listed above it"]


def test_what_has_no_effect_gets_a_warning():
    text = "{models: {a: {url: a.mar, timeout_ms: 5}}, dag: {b: []}, extra: 1}"
    assert parse(text, like_torchserve=True).warnings == [
        "'extra' in the spec has no effect.",
        "'timeout_ms' in models.a has no effect. Did you mean timeout-ms?",
        "the model a is not in the dag, and is not loaded",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("DAG: {a: []}", "'DAG' in the spec is not a setting. Did you mean dag"),
        ("dag: [a, b]", "needs a dag"),
        ("dag: {a: [c], b: [c]}", "nothing leads to a or b"),
        ("dag: {a: [b], b: [c], c: [b]}", "cycle: b -> c -> b"),
        ("dag: {a: [no]}", "put it in quotes"),
        ("dag: {a: 'b, c'}", "'b, c' cannot be a node's name"),
        ("dag: {a: [{b: c}]}", "cannot be a node's name"),
        (f"dag: {{a: {list(range(MAX_NODES))}}}", f"more than {MAX_NODES} nodes"),
        ("{models: [a], dag: {a: []}}", "models must hold keys"),
        ("{models: {a: a.mar}, dag: {a: []}}", "needs `url: ARCHIVE`"),
        ("{models: {a: {URL: a.mar}}, dag: {a: []}}", "'URL' in models.a is not a setting. Did you mean url"),
        ("{models: {a: {batch-size: 2}}, dag: {a: []}}", "models.a needs a url"),
        ("{models: {timeout_ms: 5}, dag: {a: []}}", "Did you mean timeout-ms"),
        ("{models: {timeout-ms: 5s}, dag: {a: []}}", "models.timeout-ms is '5s'"),
        ("{models: {a: {url: a.mar, timeout_ms: 5}}, dag: {a: []}}", "Did you mean timeout-ms"),
        ("{models: {retry-attempts: yes}, dag: {a: []}}", "models.retry-attempts is 'true'"),
        ("{models: {a: {url: a.mar, batch-size: 0}}, dag: {a: []}}", "models.a.batch-size is 0"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(text, cause):
    with pytest.raises(InvalidWorkflow, match=cause):
        parse(text)
