import json

import numpy
import pytest

from app.sources.unmet import unmet_requirements

HAS = f"the server has {numpy.__version__}"
REPOSITORY = "https://example.invalid/org/dep.git"


@pytest.fixture
def unmet(tmp_path):
    """The model's folder holds dep 1.0, installed from a repository."""
    (info := tmp_path / "dep-1.0.dist-info").mkdir()
    needs = ["numpy; extra == 'fast'", "relight-absent>=2; extra == 'all'", "dep[loop]; extra == 'loop'"]
    (info / "METADATA").write_text("\nRequires-Dist: ".join(["Name: dep\nVersion: 1.0", *needs]))
    vcs = {"vcs": "git", "requested_revision": "v1", "commit_id": "abc123"}
    (info / "direct_url.json").write_text(json.dumps({"url": REPOSITORY, "vcs_info": vcs}))
    (tmp_path / "old.txt").write_text("numpy<1\nrelight-absent\n-r r.txt")

    def check(text):
        (tmp_path / "r.txt").write_text(text)
        return unmet_requirements("r.txt", tmp_path)

    return check


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff# Nothing.\r\n\r\nNumPy >= 1.26  # Why.\r\nPyYAML\r\npython_multipart",
        f"--extra-index-url https://example.invalid\nnumpy=={numpy.__version__} \\\n  --hash=sha256:00",
        "relight-absent; sys_platform == 'win32'",
        "torchserve==0.12.0",
        "dep[fast,loop]~=1.0",
        "./wheels/dep-1.0-py3-none-any.whl",
        f"git+{REPOSITORY}\ndep @ git+{REPOSITORY}@v1\n-e git+{REPOSITORY}@abc1#egg=dep",
    ],
)
def test_what_the_server_has_is_met(unmet, text):
    assert unmet(text) == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("numpy\nnumpy==1.24.4", [f"numpy==1.24.4 ({HAS})"]),
        ("-r old.txt", [f"numpy<1 ({HAS})", "relight-absent (not installed)"]),
        ("-c old.txt", [f"numpy<1 ({HAS})"]),
        ("dep[all]", ["dep[all] (it needs relight-absent>=2: not installed)"]),
        ("./dep-2.0-py3-none-any.whl", ["./dep-2.0-py3-none-any.whl (the server has 1.0)"]),
        ("./src\n" * 12, ["./src (not installed)"] * 10 + ["and more"]),
        ("-e ./src", ["./src (not installed)"]),
        (f"git+{REPOSITORY}@v2", [f"git+{REPOSITORY}@v2 (not installed)"]),
        (
            "numpy @ https://me:secret@example.invalid/n.zip?signature=1",
            [f"numpy @ https://example.invalid/n.zip ({HAS}, from elsewhere)"],
        ),
        (
            "-r gone.txt",
            ["packages that cannot be checked (Cannot read gone.txt: No such file or directory)"],
        ),
    ],
)
def test_what_it_lacks_is_named(unmet, text, expected):
    assert unmet(text) == expected
