import json

import pytest

from app.archives.manifest import Manifest, read_manifest, read_model_config, read_yaml
from workers.errors import InvalidModel

MODEL = {"modelName": "m", "modelVersion": "1.0", "handler": "h.py"}
YAML = "batchSize: 4\nhandler:\n  label: café\n"


def manifest(folder, text):
    (folder / "MAR-INF").mkdir(exist_ok=True)
    (folder / "MAR-INF" / "MANIFEST.json").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_manifest(folder)


def config(folder, text):
    (folder / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_yaml(folder / "c.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "  \n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    def saved(text):
        return text.replace("\n", newline).encode(encoding)

    assert config(tmp_path, saved(YAML)) == {"batchSize": 4, "handler": {"label": "café"}}
    assert manifest(tmp_path, saved(json.dumps({"model": MODEL}, indent=2))).document == {"model": MODEL}


def test_a_version_without_quotes_keeps_its_digits(tmp_path):
    assert manifest(tmp_path, '{"model": {"modelVersion": 1.10}}').version == "1.10"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n"model": }', "line 2: not valid JSON"),
        ("", "MANIFEST.json is empty"),
        ("[]", "keys and values, not a list"),
        ("{}", 'no "model" object'),
        ('{"model": {"handler": ["a"]}}', '"handler" must be a string'),
        ('{"runtime": "LSP", "model": {}}', r"LSP is TorchServe's C\+\+ backend"),
        ('{"runtime": "java", "model": {}}', "python or python3, not 'java'"),
        pytest.param("[" * 100_000, "nested more than 64", id="deep"),
    ],
)
def test_a_bad_manifest_names_its_fault(tmp_path, text, cause):
    with pytest.raises(InvalidModel, match=cause):
        manifest(tmp_path, text)


def aliases(template):
    lines = [f"a{n}: &a{n} {template.format(', '.join([f'*a{n - 1}'] * 9))}" for n in range(1, 12)]
    return "\n".join(["a0: &a0 {k: v}", *lines])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: 1\nb: [\n", "line 3: not valid YAML"),
        ("a: 1\nb:\xa02\nc: 3", "Line 2 has a no-break space"),
        ("a:\n\tb: 2", "Line 2 has a tab"),
        ("batchSize:4", "keys and values, not a str"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a: !!bool maybe", "not valid YAML"),
        ("a: 2024-13-45", "not valid YAML"),
        ("a: &a [*a]", "aliases expanded"),
        pytest.param(aliases("[{}]"), "aliases expanded", id="aliases"),
        pytest.param(aliases("{{<<: [{}]}}"), "aliases expanded", id="merges"),
        pytest.param("a: " + "[" * 70 + "]" * 70, "nested more than 64", id="deep"),
        pytest.param("a:\n" + "- " * 2000, "nested more than 64", id="deeper"),
        pytest.param("#" * (2**20 + 1), "larger than the limit", id="large"),
        ("a: 1\nb: é".encode("cp1252"), "line 2: this is not UTF-8"),
    ],
)
def test_bad_yaml_names_its_fault(tmp_path, text, cause):
    with pytest.raises(InvalidModel, match=cause):
        config(tmp_path, text)


def test_ordinary_aliases_and_empty_files_work(tmp_path):
    assert config(tmp_path, "a: &a {k: 1}\nb: {<<: *a, j: 2}")["b"] == {"k": 1, "j": 2}
    assert config(tmp_path, "# nothing yet\n") == {}


def test_the_config_file_is_inside_the_model(tmp_path):
    with pytest.raises(InvalidModel, match="outside the model's folder"):
        read_model_config(tmp_path, Manifest(config_file="../c.yaml"))
