"""The manual's teaching pages print what they say."""

import pytest
from PIL import Image

from tests.docs.pages import Terminal, follow


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/python.md"])
def test_a_pages_commands_print_what_it_says(page, tmp_path):
    Image.new("RGB", (300, 200)).save(tmp_path / "photo.jpg")
    with Terminal(tmp_path) as terminal:
        follow(page, terminal)
