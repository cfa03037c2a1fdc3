"""One meaning for every encoding: text becomes the JSON that it spells, and JSON the objects that it holds.

A form, a query, gRPC's inputs and a BYTES tensor have only text, so each place's type says how to read it.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

from workers.formats import codec
from workers.formats.validation import validator_for
from workers.handling.native import values
from workers.handling.native.annotations import FILES, SCALARS, Kind
from workers.handling.native.shapes import Shape, type_of
from workers.handling.native.values import Misfit, at
from workers.messages import Field
from workers.spec import ModelSpec

MAX_DIGITS = 1000  # Of a decimal, and of its exponent's size. Making an integer of one takes quadratic time.

_NO_SCALAR = object()
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")  # As JSON spells one.
_NUMERIC = {"int", "float", "decimal", "timedelta"}
_LOOSELY_SPELT = {"int": int, "float": float, "bool": bool}  # As "+5", ".5" and a checkbox's "on" are.


class Converter:
    """For the inputs of one handler. Its methods raise Misfit."""

    def __init__(self, inputs: Shape, spec: ModelSpec) -> None:
        self._inputs, self._upright = inputs, spec.exif_orientation
        places = inputs.within()
        self.takes_decimals = any("decimal" in each.types for each in places)
        self.takes_pictures = any(each.kind is Kind.IMAGE for each in places)
        # A model's own `__init__` runs the class's validator, which drops unknown names at any depth.
        self._checks_names = any(each.has_own_init for each in places)
        # Pydantic cannot make a file or an exact decimal from JSON.
        self.makes_objects = self.takes_decimals or inputs.has_files or self._checks_names
        self.takes_integers = any("int" in each.types for each in places)
        usual = values.loads_whole_numbers if self.takes_integers else codec.loads
        self.loads: values.Loads = codec.loads_exactly if self.takes_decimals else usual
        if self.takes_pictures and not spec.limit_max_image_pixels:
            from ts._pictures import lift_pixel_limit  # Most handlers do without Pillow.

            lift_pixel_limit()

    # From text to JSON. A file stays a `Field`.

    def from_fields(self, shape: Shape, fields: Sequence[Field]) -> Any:
        """The value of the fields that share a name."""
        field = fields[-1]
        if shape.takes_lists and (len(fields) > 1 or shape.at(0).kind in FILES):
            return self._items(shape, fields)
        if len(fields) > 1 and (field.filename or len(set(fields)) > 1):  # The same text twice loses nothing.
            raise Misfit(f"Input should be sent once, not {len(fields)} times")
        return field if shape.kind in FILES else self._from_field(shape, field)

    def from_elements(self, shape: Shape, array: Any) -> Any:
        """The value of a BYTES tensor. Its sizes give the nesting, so a list's text is taken as it is."""
        item = shape.at(0)
        if item.takes_lists and (array.ndim > 1 or array.size != 1):
            return [at(n, self.from_elements, shape.at(n), array[n, ...]) for n in range(len(array))]
        holds_texts = shape.kind is Kind.LIST and item.takes_text and item.kind is not Kind.OTHER
        if array.size == 1 and not (array.ndim and holds_texts):
            return self.from_fields(shape, [Field("", array.item())])  # It may be a whole list, in JSON.
        return self._items(shape, (Field("", each) for each in array.flat))

    def _items(self, shape: Shape, fields: Iterable[Field]) -> list[Any]:
        return [at(n, self.from_fields, shape.at(n), [each]) for n, each in enumerate(fields)]

    def _from_field(self, shape: Shape, field: Field) -> Any:
        kind, types = shape.kind, shape.types
        says_json = field.content_type and values.is_json(field.content_type)
        if says_json and (kind is Kind.OTHER or (kind in SCALARS and not field.filename)):
            return values.read_json(field.data, self.loads)
        if kind is Kind.RECORD and "dict" in types:
            return values.read_json(field.data, self.loads)
        if kind not in SCALARS and not (kind is Kind.TEXTS and values.is_text(field.content_type)):
            whole = values.collection_in(field.data, self.loads)
            if whole is not None and types & {type_of(whole), "any"}:
                return whole
        try:
            text = values.read_text(field)
        except Misfit:
            if kind is Kind.OTHER:
                return field.data
            raise
        if shape.takes_text and not (kind is Kind.LIST and shape.takes_lists):
            return text
        text = text if text in shape.choices else text.strip()
        if (value := self._scalar(shape, text)) is not _NO_SCALAR:
            return value
        if shape.takes_lists and not types & {"spelt", "decimal", "timedelta"}:
            return self._items(shape, [field])
        return text

    def _scalar(self, shape: Shape, text: str) -> Any:
        """The choice, number, boolean or null that the text spells, if the place takes it."""
        types = shape.types
        if text in shape.choices:
            return shape.choices[text]
        if text == "null" and "none" in types and not (shape.takes_lists and shape.at(0).takes_text):
            return None
        if shape.has_own_reader and not (shape.is_union or shape.choices):
            return _NO_SCALAR  # The handler's validator may read "10" in a way of its own.
        if types & _NUMERIC and _NUMBER.fullmatch(text):
            return values.read_json(text.encode(), self.loads)
        for name, cls in _LOOSELY_SPELT.items():
            if name in types and (cls is bool or "decimal" not in types):
                with contextlib.suppress(ValueError):
                    return validator_for(cls).validate_python(text)
        return _NO_SCALAR

    # From JSON to objects.

    def with_objects(self, given: dict[str, Any]) -> Any:
        """The inputs with their files read, and with a decimal for each number that may be one."""
        return self._convert(self._inputs, given, self._read_file)

    def check_pictures(self, items: Iterable[dict[str, Any]]) -> None:
        """The limit on pixels counts all the pictures of these items, before any of them is decoded."""
        from ts._pictures import UnreadablePicture, check_pixels

        found: list[Any] = []

        def collect(shape: Shape, value: Any) -> None:
            if shape.kind is Kind.IMAGE:
                found.append(value)

        for given in items:
            self._convert(self._inputs, given, collect)
        try:
            if len(found) > 1:  # A picture is also checked as it is read.
                check_pixels(_contents(found))
        except UnreadablePicture as error:
            raise Misfit(str(error)) from None

    def _convert(self, shape: Shape, value: Any, read_file: Callable[[Shape, Any], Any]) -> Any:
        if shape.kind in FILES:
            return None if value is None else read_file(shape, value)
        if isinstance(value, dict | list):
            copy, is_closed = value.copy(), self._checks_names and shape.is_closed and isinstance(value, dict)
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                if is_closed and key not in shape.members:
                    raise Misfit("", key)
                if (place := shape.at(key)).has_files or self.takes_decimals or self._checks_names:
                    copy[key] = at(key, self._convert, place, each, read_file)
            return copy
        if type(value) is codec.Numeral:
            return _decimal(value.text) if "decimal" in shape.types else values.read_number(value.text)
        if isinstance(value, str) and "decimal" in shape.types and shape.types & {"int", "float"}:
            return value if shape.takes_text else _decimal(value)  # Or else the other number would take it.
        return value

    def _read_file(self, shape: Shape, value: Any) -> Any:
        if shape.kind is Kind.BYTES and (shape.in_model or shape.is_encoded):  # These have their own rules.
            return value.data if isinstance(value, Field) else value
        return values.read_file(shape.kind, shape.annotation, value, self._upright)


def is_left_blank(shape: Shape, *, in_form: bool, required: bool, alone: bool) -> bool:
    """Whether an empty field gives no value. A browser sends one for each box or file that was left unused.

    `alone` says that no field of the same name has a value.
    """
    item = shape.at(0) if shape.kind is Kind.LIST else shape
    if item.kind in FILES:
        return in_form or item.kind in (Kind.IMAGE, Kind.ARRAY)
    if not alone:
        return False  # To leave it out would move the items that follow.
    if "json" in item.types or not (item.takes_text or "" in item.choices):
        return True
    # A form has no null, so there a blank stands for one.
    return in_form and not required and ("none" in shape.types or item.is_constrained)


def _contents(files: Iterable[Any]) -> Iterable[bytes]:
    for file in files:
        with contextlib.suppress(Misfit):  # It is refused by name when it is read.
            yield values.file_in(file).data


def _decimal(text: str) -> Any:
    try:
        number = Decimal(text)
    except InvalidOperation:
        return text  # Validation will say what is wrong with it.
    if max(len(text), abs(number.adjusted())) > MAX_DIGITS:
        raise Misfit(f"Input should be a decimal of at most {MAX_DIGITS} digits")
    return number
