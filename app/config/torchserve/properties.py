"""Java's properties syntax."""

import re
from collections.abc import Iterator, Mapping

_ENTRY = re.compile(r"((?:\\.|[^\\=:\s])*+)\s*[=:]?(.*)", re.DOTALL)
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.DOTALL)
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}


def parse_properties(text: str) -> dict[str, str]:
    """The last duplicate wins. Unlike Java, spaces at the end of a line count for nothing.

    Raises ValueError, naming the line.
    """
    properties = {}
    for number, line in _logical_lines(text):
        entry = _ENTRY.fullmatch(line)
        assert entry  # Both groups can be empty.
        try:
            properties[_unescape(entry[1])] = _unescape(entry[2]).strip()
        except ValueError:
            raise ValueError(
                f"line {number} has a malformed \\uXXXX escape; write a backslash as \\\\"
            ) from None
    return properties


def format_properties(properties: Mapping[str, str]) -> str:
    return "".join(f"{_escape(key, ' =:#!')}={_escape(value)}\n" for key, value in properties.items())


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    pieces: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], start=1):
        line = line.strip()
        if not pieces and line[:1] in ("", "#", "!"):
            continue
        if (len(line) - len(line.rstrip("\\"))) % 2:
            pieces.append(line[:-1])
            continue
        if whole := "".join([*pieces, line]):
            yield number - len(pieces), whole
        pieces = []


def _unescape(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if code.startswith("u") else _CONTROLS.get(code, code)

    # Escapes are UTF-16 units, so a pair of them may be one character.
    return _ESCAPE.sub(character, text).encode("utf-16", "surrogatepass").decode("utf-16")


def _escape(text: str, special: str = "") -> str:
    def escaped(character: str) -> str:
        if character in f"\\{special}":
            return f"\\{character}"
        if " " <= character <= "~":
            return character
        units = character.encode("utf-16-be", "surrogatepass").hex()
        return "".join(f"\\u{units[start : start + 4]}" for start in range(0, len(units), 4))

    return "".join(map(escaped, text))
