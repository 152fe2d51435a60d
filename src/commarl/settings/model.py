"""The base class of every group of settings."""

import re
from ast import literal_eval
from pathlib import PurePath
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from commarl.settings.yaml_file import SourceNumber

NULL_VALUES = (None, "None", "null")
GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")  # ambiguous: thousands separator or decimal mark

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Settings(BaseModel):
    """Typed and immutable settings that reject unknown keys. A validator rejects a value by raising ValueError."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _parse_by_declared_type(cls, value: Any, info: ValidationInfo) -> Any:
        """Parse a string by the field's type, so that `label=1e5` remains a string and `t_max=1e5` is an integer."""
        field = cls.model_fields[str(info.field_name)]
        allowed_types = _get_allowed_types(field.annotation)
        is_count = int in allowed_types or (isinstance(field.default, int | float) and field.default >= 1000)
        text = value.text if isinstance(value, SourceNumber) else value
        if is_count and isinstance(text, str) and GROUPED_DIGITS.fullmatch(text):
            raise ValueError(
                f"'{text}' is ambiguous. For a count, write {re.sub('[.,]', '', text)}, without separators."
            )
        if isinstance(value, SourceNumber) and str in allowed_types and not allowed_types & {int, float}:
            return value.text
        if isinstance(value, PurePath):
            return str(value)
        if isinstance(value, str):
            if type(None) in allowed_types and value in NULL_VALUES:
                return None
            if list in allowed_types:
                return [item.strip().strip("'\"") for item in value.strip("[]() ").split(",") if item.strip()]
            if str not in allowed_types:
                value = parse_literal(value)
        if isinstance(value, bool) and bool not in allowed_types and allowed_types & {int, float}:
            raise ValueError(f"expected a number, not {value}")
        return value


def _get_allowed_types(annotation: Any) -> set[Any]:
    """Return the unparameterized types that `annotation` allows."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _get_allowed_types(arguments[0])
    if origin in (Union, UnionType):
        return set().union(*map(_get_allowed_types, arguments))
    if origin is Literal:
        return set(map(type, arguments))
    return {origin or annotation}


def parse_literal(value: Any) -> Any:
    """Parse a string as a Python literal, if it is one. `1,000` is returned unchanged, not as a tuple."""
    if not isinstance(value, str) or re.fullmatch(r"\d+(,\d+)+", value):
        return value
    try:
        return literal_eval(value)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return value
