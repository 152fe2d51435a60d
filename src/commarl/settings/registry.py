"""A registry of classes by name. Each is imported on first access, so that a run loads only what it uses."""

import pkgutil
from collections.abc import Iterator, Mapping


class Registry[Entry](Mapping[str, Entry]):
    def __init__(self, package: str, paths: dict[str, str]) -> None:
        """`paths` are `module:Class`, within `package`."""
        self.package = package
        self.paths = paths

    def __getitem__(self, name: str) -> Entry:
        return pkgutil.resolve_name(f"{self.package}.{self.paths[name]}")

    def __contains__(self, name: object) -> bool:
        return name in self.paths

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)
