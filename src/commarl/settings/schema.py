"""Descriptions of the settings that the classes declare: name, allowed values, default and docstring."""

from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from commarl.settings.validation import get_nested_model

TYPE_NAMES = {bool: "True, False", int: "integer", float: "number", str: "text", NoneType: "None", dict: "mapping"}
BOUND_OPERATORS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<"}


class SettingDescription(NamedTuple):
    name: str
    values: str
    default: str
    description: str


def describe_settings(model: type[BaseModel], defaults: dict[str, Any], prefix: str = "") -> list[SettingDescription]:
    """Describe every setting of `model`, with dotted names for nested groups. `defaults` override the class's."""
    descriptions = []
    for name, field in model.model_fields.items():
        default = defaults.get(name, "" if field.is_required() else field.get_default(call_default_factory=True))
        if nested_model := get_nested_model(field):
            descriptions += describe_settings(nested_model, dict(default or {}), f"{prefix}{name}.")
        else:
            values = _format_allowed_values(field.annotation, field.metadata)
            descriptions.append(
                SettingDescription(prefix + name, values, _format_value(default), _get_description(model, name))
            )
    return descriptions


def _get_description(model: type[BaseModel], name: str) -> str:
    """Return the docstring of the field `name`. A subclass that overrides only the default inherits it."""
    fields = (getattr(parent, "__pydantic_fields__", {}).get(name) for parent in model.__mro__)
    return " ".join(next((field.description for field in fields if field and field.description), "").split())


def _format_allowed_values(annotation: Any, constraints: list[Any]) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        nested_metadata = [extra.metadata for extra in arguments[1:] if isinstance(extra, FieldInfo)]
        return _format_allowed_values(
            arguments[0], [constraint for metadata in nested_metadata for constraint in metadata]
        )
    if origin in (Union, UnionType):
        return ", ".join(_format_allowed_values(member, constraints) for member in arguments)
    if origin is Literal:
        return ", ".join(map(str, arguments))
    bounds = [
        f"{operator} {getattr(constraint, key):,}"
        for key, operator in BOUND_OPERATORS.items()
        for constraint in constraints
        if hasattr(constraint, key)
    ]
    type_name = TYPE_NAMES.get(origin or annotation, "list")
    return f"{type_name} {' and '.join(bounds)}" if bounds and annotation in (int, float) else type_name


def _format_value(value: Any) -> str:
    """Format `value` as it would be typed after `with`."""
    if isinstance(value, list | tuple):
        return ",".join(map(_format_value, value))
    if isinstance(value, float):
        return f"{value:.10g}"
    return str(value)
