"""Validating values against a settings class, with a single error message on failure."""

from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from commarl.errors import UserError, format_suggestion, format_unknown_name
from commarl.settings.yaml_file import ConfigLayer, Key


def validate_layer[Model: BaseModel](model: type[Model], layer: ConfigLayer, group_key: Key = ()) -> Model:
    """Build `model` from the values of `layer`, or from its group at `group_key`."""
    values: Any = layer.values
    for name in group_key:
        values = values.get(name, {})
    try:
        return model.model_validate(values)
    except ValidationError as failure:
        # Report the root cause: an unsupported choice comes with unknown keys, and a misspelled key with a missing one.
        priorities = {"literal_error": 0, "extra_forbidden": 1}
        error = min(failure.errors(), key=lambda error: priorities.get(error["type"], 2))
        key = (*group_key, *map(str, error["loc"]))
        names = [".".join((*group_key, name)) for name in list_setting_names(model)]
        raise create_located_error(layer, key, _format_error(error, ".".join(key), names)) from None


def create_located_error(layer: ConfigLayer, key: Key, reason: str) -> UserError:
    """Return a UserError prefixed with the origin of `key`, or of the nearest group that contains it."""
    origins = (layer.origins.get(key[:length]) for length in range(len(key), -1, -1))
    origin = next(filter(None, origins), None)
    return UserError(f"{origin}: {reason}" if origin else reason)


def list_setting_names(model: type[BaseModel]) -> list[str]:
    """Return every key of `model`, with dotted names for nested groups."""
    names = []
    for name, field in model.model_fields.items():
        names.append(name)
        if nested_model := get_nested_model(field):
            names += [f"{name}.{nested_name}" for nested_name in list_setting_names(nested_model)]
    return names


def get_nested_model(field: FieldInfo) -> type[BaseModel] | None:
    candidate_types = (field.annotation, *get_args(field.annotation))
    return next((cls for cls in candidate_types if isinstance(cls, type) and issubclass(cls, BaseModel)), None)


def _format_error(error: ErrorDetails, key: str, names: list[str]) -> str:
    value = error["input"]
    match error["type"]:
        case "extra_forbidden":
            return format_unknown_name("setting", key, names)
        case "missing":
            return f"the setting '{key}' is missing."
        case "value_error":
            reason = str(error["ctx"]["error"])
            return f"{key}: {reason}" if key else reason
        case "literal_error":
            choices = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            return f"{key} cannot be {value!r}. {format_suggestion(str(value), choices)}"
        case "model_type":
            nested_names = [name for name in names if name.startswith(f"{key}.")]
            return f"'{key}' is a group of settings, not a value. Set one of: {', '.join(nested_names)}."
    return f"{key} cannot be {value!r}: {error['msg'].replace('Input should', 'it must').split(', unable')[0]}."
