"""The Arrow type that holds every one of a column's JSON values exactly, if there is one."""

from typing import Any

import pyarrow as pa

MAX_DEPTH = 16
MAX_FIELDS = 256  # Of a struct. An object with more is more likely to be a lookup table.
_EXACT_IN_A_FLOAT = 2**53


class ColumnType:
    """It widens with each value that it is shown. A null fits any type."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._kinds: set[type] = set()
        self._widest = 0  # Of its integers.
        self._items: ColumnType | None = None  # Of its lists, or the values of objects whose keys differ.
        self._fields: dict[str, ColumnType] | None = None
        self._keys_differ = self._unfit = False

    def add(self, value: Any) -> None:
        if value is None or self._unfit:
            return
        self._kinds.add(kind := type(value))
        if kind is int:
            self._widest = max(self._widest, abs(value))
        elif kind is str:
            self._unfit = not _is_unicode(value)
        elif kind in (list, dict) and self._depth >= MAX_DEPTH:
            self._unfit = True
        elif kind in (list, dict):
            # An object is tried both as a struct and as a map, so a map of any depth would double the work
            # at each level.
            self._items = self._items or ColumnType(max(self._depth + 1, (MAX_DEPTH - 1) * (kind is dict)))
            if kind is dict:
                self._add_object(value, self._items)
            elif set(map(type, value)) == {float}:  # A vector needs no look at each number.
                self._items.add(0.0)
            else:
                for item in value:
                    self._items.add(item)

    def arrow(self) -> Any:
        """None if the values have no one type."""
        kinds = self._kinds
        if self._unfit:
            return None
        if kinds == {int}:
            return pa.int64() if self._widest < 2**63 else None
        if kinds in ({float}, {int, float}):
            return pa.float64() if self._widest <= _EXACT_IN_A_FLOAT else None
        if kinds == {dict} and self._fields and not self._keys_differ:
            fields = {name: each.arrow() for name, each in self._fields.items()}
            return None if any(each is None for each in fields.values()) else pa.struct(fields)
        if kinds in ({list}, {dict}) and self._items and (items := self._items.arrow()) is not None:
            return pa.list_(items) if kinds == {list} else pa.map_(pa.string(), items)
        plain = {frozenset(): pa.null(), frozenset([str]): pa.string(), frozenset([bool]): pa.bool_()}
        return (plain | {frozenset([bytes]): pa.binary()}).get(frozenset(kinds))

    def _add_object(self, value: dict[str, Any], values: "ColumnType") -> None:
        if self._fields is None:
            self._fields = {name: ColumnType(self._depth + 1) for name in value}
            self._keys_differ = len(value) > MAX_FIELDS
        self._keys_differ |= value.keys() != self._fields.keys()
        for name, each in value.items():
            self._unfit |= not _is_unicode(name)
            values.add(each)
            if not self._keys_differ:
                self._fields[name].add(each)


def _is_unicode(text: str) -> bool:
    """JSON can hold half a surrogate pair, and Arrow cannot."""
    return text.isascii() or not any("\ud800" <= char <= "\udfff" for char in text)
