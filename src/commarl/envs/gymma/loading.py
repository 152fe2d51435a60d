"""Construction of an environment from `env_args.key`."""

import importlib
import inspect
import pkgutil
import re
import sys
from ast import literal_eval
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from commarl.errors import UserError, format_suggestion, format_unknown_name
from commarl.settings.plugins import load_class
from commarl.utils.optional_dependencies import import_optional

YAML_KEYWORDS = (
    dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False) | {"null": None}
)


def create_env(key: str, arguments: dict[str, Any], optional_arguments: dict[str, Any]) -> Any:
    """Construct the environment `key` with `arguments`, and those `optional_arguments` that it declares."""
    constructor = _resolve_constructor(key)
    parameters = inspect.signature(constructor).parameters
    # PyMARL passes a seed to every class, and many read it from **kwargs.
    takes_seed_in_kwargs = hasattr(constructor, "get_obs") and any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )
    accepted_arguments = {
        name: value
        for name, value in optional_arguments.items()
        if name in parameters or (takes_seed_in_kwargs and name == "seed")
    }
    string_parameters = [
        name
        for name, parameter in parameters.items()
        if isinstance(parameter.default, str) or parameter.annotation in (str, "str")
    ]
    parsed_arguments = {
        name: value if name in string_parameters else parse_argument(value) for name, value in arguments.items()
    }
    try:
        return constructor(**(accepted_arguments | parsed_arguments))
    except TypeError as error:
        if "argument" not in str(error):
            raise
        raise UserError(f"env_args do not match its constructor: {str(error).split(' was raised')[0]}") from None


def parse_argument(value: Any) -> Any:
    """Parse a string, as command-line overrides provide it, into the Python value that it represents."""
    if isinstance(value, dict):
        return {name: parse_argument(inner) for name, inner in value.items()}
    if not isinstance(value, str):
        return value
    try:
        return YAML_KEYWORDS[value.lower()] if value.lower() in YAML_KEYWORDS else literal_eval(value)
    except (ValueError, SyntaxError):
        return value


def _resolve_constructor(key: str) -> Callable[..., Any]:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    if key.startswith("vmas-"):
        fixed_arguments = {
            "num_envs": 1,
            "continuous_actions": False,
            "terminated_truncated": True,
            "wrapper": "gymnasium",
        }
        return partial(_import_module("vmas").make_env, key.removeprefix("vmas-").replace("-", "_"), **fixed_arguments)
    if key.startswith("pz-") or re.fullmatch(r"\w+/[\w-]+", key) or re.fullmatch(r"pettingzoo\.\w+\.\w+_v\d+", key):
        return _get_registered_constructor(key)

    path, colon, name = key.rpartition(":")
    if path.endswith(".py"):
        return _require_env_class(load_class(key), key)
    if not colon:
        if "." not in key:
            return _get_registered_constructor(key)
        path, name = key, "parallel_env"
    module = _import_module(path)
    if name in _list_versioned_modules(module):
        return _resolve_constructor(f"{path}.{name}")
    if hasattr(module, name):
        if name == "parallel_env":
            return module.parallel_env
        return _require_env_class(getattr(module, name), key)
    if not name.isidentifier():
        return _get_registered_constructor(name)
    choices = _list_versioned_modules(module) + [name for name, value in vars(module).items() if _is_env_class(value)]
    raise UserError(f"{path} has no '{name}'. {format_suggestion(name, choices) if choices else ''}")


def _require_env_class(candidate: Any, key: str) -> type:
    if not _is_env_class(candidate):
        raise UserError(f"{key} is not a class with `reset` and `step` methods.")
    return candidate


def _is_env_class(candidate: Any) -> bool:
    return inspect.isclass(candidate) and hasattr(candidate, "reset") and hasattr(candidate, "step")


def _get_registered_constructor(key: str) -> Callable[..., Any]:
    """Return the constructor of an id in PettingZoo's parallel registry or in Gymnasium's."""
    gymnasium = import_optional("gymnasium", "gymma")
    if key in gymnasium.registry:
        return partial(_make_gymnasium_env, gymnasium.spec(key))
    specs = {}
    if key.startswith(("pz-", "pettingzoo.")) or "/" in key:
        if key.startswith(("pz-mpe-", "mpe/", "pettingzoo.mpe.")):
            _import_module("mpe2")  # registers its ids
        specs = _get_pettingzoo_specs()
    if key in specs:
        return specs[key].make
    if key.startswith("pz-"):
        raise UserError(
            format_unknown_name("PettingZoo environment", key, [name for name in specs if name.startswith("pz-")])
        )
    message = format_unknown_name("environment id", key, [*gymnasium.registry, *specs]).partition(" Choices:")[0]
    raise UserError(f"{message} Include the package that registers it in the key, as in PACKAGE:ID.")


def _get_pettingzoo_specs() -> dict[str, Any]:
    """Return each parallel environment's spec under its id, its module's name and EPyMARL's key."""
    specs = {}
    for spec in import_optional("pettingzoo", "gymma").parallel_registry.values():
        module_name = f"{spec.name}_v{spec.version}"
        specs[spec.id] = spec
        specs[f"{spec.namespace}/{module_name}"] = spec
        specs[f"pettingzoo.{spec.namespace}.{module_name}"] = spec
        specs[f"pz-{spec.namespace}-{module_name.replace('_', '-')}"] = spec
    return specs


def _make_gymnasium_env(spec: Any, /, **arguments: Any) -> Any:
    # `gymnasium.make` would keep this argument for its TimeLimit wrapper, and leave the constructor's at its default.
    if "max_episode_steps" in arguments and "max_episode_steps" in spec.kwargs:
        spec = replace(spec, kwargs=spec.kwargs | {"max_episode_steps": arguments["max_episode_steps"]})
    # The checker expects a single agent.
    return import_optional("gymnasium", "gymma").make(spec, disable_env_checker=True, **arguments)


def _import_module(path: str) -> ModuleType:
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError as error:
        missing_package = str(error.name).partition(".")[0]
        if missing_package in ("gymnasium", "pettingzoo"):
            import_optional(missing_package, "gymma")
        raise UserError(
            f"there is no module '{error.name}'. Install its package, or name a class as MODULE:Class or FILE.py:Class."
        ) from None


def _list_versioned_modules(package: ModuleType) -> list[str]:
    """Return the submodules that follow PettingZoo's naming convention for environments, NAME_vN."""
    return [module.name for module in pkgutil.iter_modules(getattr(package, "__path__", [])) if "_v" in module.name]
