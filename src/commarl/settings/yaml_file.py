"""Reading a user's YAML file, with the line number of every key for error messages."""

import logging
import re
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from commarl.errors import UserError

MAX_BYTES = 256 * 1024
MAX_VALUES = 20_000  # counted with aliases expanded, since they can make a small file grow without bound
MAX_DEPTH = 12
SPACING_TABS = re.compile(rb"(?<=:)\t+|(?<!\t)\t+(?= *(?:#|\r|\n|\Z))")  # YAML allows these, and the parser does not
# No-break spaces, as pasted from web pages, in an indent or after a colon, dash or comma.
SPACING = re.compile(rb"(?m)(?:^|(?<=[:,-]))(?: |\xc2\xa0|\xe2\x80\xaf)+")
NO_BREAK_SPACE = re.compile(rb"\xc2\xa0|\xe2\x80\xaf")
STANDARD_TAG = "tag:yaml.org,2002:"

Key = tuple[str, ...]


class ConfigLayer(NamedTuple):
    """The values from one source, and the origin of each key, such as its file and line."""

    values: dict[str, Any]
    origins: dict[Key, str]


class SourceNumber:
    """A number that retains its source text, for string settings: `game_version: 4.10` is not 4.1."""

    text: str


class SourceInt(SourceNumber, int):
    pass


class SourceFloat(SourceNumber, float):
    pass


def read_yaml(path: Path) -> ConfigLayer:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for a settings file.")
    return deepcopy(_parse_yaml(content, path))


@lru_cache(maxsize=256)  # a sweep reads the same few files for each of its runs
def _parse_yaml(content: bytes, path: Path) -> ConfigLayer:
    yaml = YAML(typ="safe", pure=True)
    content = SPACING.sub(lambda match: NO_BREAK_SPACE.sub(b" ", match[0]), content)
    try:
        root = yaml.compose(SPACING_TABS.sub(b" ", content))
    except MarkedYAMLError as error:
        raise UserError(_format_syntax_error(error, path)) from None
    except YAMLError as error:
        raise UserError(
            f"{path} is not valid UTF-8; save it with that encoding. {str(error).splitlines()[0]}."
        ) from None
    except RecursionError:
        raise _create_limit_error(path) from None
    reader = _NodeReader(yaml, path)
    values = reader.read_value(root, (), 0) if root else None
    if not isinstance(values, dict | None):
        raise UserError(f"{path} must hold 'key: value' lines, with a space after each colon.")
    return ConfigLayer(values or {}, reader.origins)


def _format_syntax_error(error: MarkedYAMLError, path: Path) -> str:
    # The scanner notices a missing colon or bracket only further down, so the start of the construct is named too.
    start = error.context_mark
    line = error.problem_mark.line
    context = f" ({error.context}, from line {start.line + 1})" if start and start.line != line else ""
    hint = " Use spaces, not tabs." if "'\\t'" in str(error.problem) else ""
    return f"{path}, line {line + 1}: {error.problem}{context}.{hint}"


def _create_limit_error(path: Path) -> UserError:
    return UserError(f"{path} exceeds the limit of {MAX_VALUES:,} values, aliases included, nested {MAX_DEPTH} deep.")


class _NodeReader:
    """Converts YAML nodes to plain values. It constructs no other objects, regardless of tags."""

    def __init__(self, yaml: YAML, path: Path) -> None:
        self.yaml = yaml
        self.path = path
        self.origins: dict[Key, str] = {(): str(path)}
        self.value_count = 0

    def format_origin(self, node: Node) -> str:
        return f"{self.path}, line {node.start_mark.line + 1}"

    def read_value(self, node: Node, key: Key, depth: int) -> Any:
        self.value_count += 1
        if depth > MAX_DEPTH or self.value_count > MAX_VALUES:
            raise _create_limit_error(self.path)
        match node, str(node.tag).removeprefix(STANDARD_TAG):
            case MappingNode(), "map":
                return self.read_mapping(node, key, depth + 1)
            case SequenceNode(), "seq":
                return [self.read_value(item, (*key, str(index)), depth + 1) for index, item in enumerate(node.value)]
            case ScalarNode(), "str" | "timestamp" | "value":
                return node.value
            case ScalarNode(), "null" | "bool" | "int" | "float":
                return self.read_scalar(node)
        raise UserError(
            f"{self.format_origin(node)}: a settings file holds plain values only, and no tag '{node.tag}'."
        )

    def read_scalar(self, node: Node) -> Any:
        try:
            value = self.yaml.constructor.construct_object(node)
        except (ValueError, LookupError):  # the text matches a number's pattern but is not valid
            return node.value
        if type(value) in (int, float) and str(value) != node.value:
            value = SourceInt(value) if isinstance(value, int) else SourceFloat(value)
            value.text = node.value
        return value

    def read_mapping(self, node: Node, key: Key, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        explicit_values: dict[str, Any] = {}
        line_numbers: dict[str, int] = {}
        for key_node, value_node in sorted(node.value, key=lambda entry: entry[0].value != "<<"):
            if not isinstance(key_node, ScalarNode):
                raise UserError(f"{self.format_origin(key_node)}: a key must be a plain name.")
            name = key_node.value
            if name == "<<":
                sources = value_node.value if isinstance(value_node, SequenceNode) else [value_node]
                for source in reversed(sources):
                    if not isinstance(source, MappingNode):
                        raise UserError(
                            f"{self.format_origin(key_node)}: '<<' must be followed by the alias of a mapping."
                        )
                    inherited |= self.read_value(source, key, depth)
                continue
            value = self.read_value(value_node, (*key, name), depth)
            if name in explicit_values:
                duplicate = (
                    f"{self.format_origin(key_node)}: duplicate key '{name}', first given on line {line_numbers[name]}"
                )
                if explicit_values[name] != value:
                    raise UserError(f"{duplicate} with another value. Keep one of them.")
                # Not an error: it is unambiguous, and PyMARL2's and EPyMARL's own files contain such duplicates.
                logging.getLogger("commarl").warning(f"{duplicate} with the same value.")
            explicit_values[name] = value
            line_numbers[name] = key_node.start_mark.line + 1
            self.origins[(*key, name)] = self.format_origin(key_node)
        return inherited | explicit_values
