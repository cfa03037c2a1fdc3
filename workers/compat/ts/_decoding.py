"""The one way in which relight reads text and base64. It is here because `ts` cannot import the server."""

import base64
import json


def to_text(data: bytes | bytearray, errors: str = "strict") -> str:
    """Read the encodings that JSON may have: UTF-8, UTF-16 and UTF-32. Raises UnicodeDecodeError."""
    return data.decode(json.detect_encoding(data), errors)


def from_base64(text: str) -> bytes:
    """Take either alphabet, with or without padding, line breaks or a `data:` prefix. Raises ValueError."""
    text = "".join(text.rpartition(";base64,")[2].split())
    # Without `validate`, any other character would be dropped silently.
    return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
