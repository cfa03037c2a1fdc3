"""Java's properties syntax."""

import re
from collections.abc import Mapping

import javaproperties


def parse_properties(text: str) -> dict[str, str]:
    """The last duplicate wins. Unlike in Java, spaces around a line count for nothing. Raises ValueError."""
    if "\0" in text:  # Any other text is valid, so a binary file would read as unknown keys.
        raise ValueError("this is not a text file; save it as UTF-8")
    lines = [line.strip() for line in re.split(r"\r\n?|\n", text)]
    try:
        return {key: value.strip() for key, value in javaproperties.loads("\n".join(lines)).items()}
    except javaproperties.InvalidUEscapeError as error:
        number = next((n for n, line in enumerate(lines, 1) if error.escape in line), len(lines))
        raise ValueError(f"line {number} has a malformed \\uXXXX escape; write a backslash as \\\\") from None


def format_properties(properties: Mapping[str, str]) -> str:
    return javaproperties.dumps(properties, timestamp=False)
