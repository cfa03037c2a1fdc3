"""Numbers as spreadsheets write them, where "1.250" may mean more than a thousand."""

import re

_WITH_COMMA = re.compile(r"[-+]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?([eE][-+]?\d+)?")
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_WITH_POINT = re.compile(r"[-+]?\d*\.\d+([eE][-+]?\d+)?")


def mark_in(cell: str) -> str:
    """The decimal mark that the cell shows, "?" if its mark may also group thousands, or nothing."""
    if "," not in cell and "." not in cell:
        return ""
    if _EITHER.fullmatch(cell := cell.strip()):
        return "?"
    if _WITH_POINT.fullmatch(cell):
        return "."
    return "," if _WITH_COMMA.fullmatch(cell) else ""


def with_point(cell: str, mark: str) -> str:
    """The number as a handler reads it. Raises ValueError if it is written with the other mark."""
    if mark == "," and _WITH_COMMA.fullmatch(cell.strip()):
        return cell.replace(".", "").replace(",", ".")
    if mark == "," and "." in cell:
        raise ValueError(f"{cell!r:.40} has a decimal point, and this file is read with decimal commas")
    if "," in cell and mark_in(cell):
        raise ValueError(f"{cell!r:.40} has a comma in it. For decimal commas, add --decimal ,")
    return cell
