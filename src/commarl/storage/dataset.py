"""Offline datasets: compressed NumPy shards and a manifest, dataset.json. docs/tactic.md describes the format."""

import io
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from commarl.data.episodes import Arrays, Episode, join_episodes
from commarl.errors import UserError
from commarl.storage.identity import hash_bytes, hash_file
from commarl.utils.files import read_versioned_json, write_atomically, write_json

FORMAT = 1
MANIFEST = "dataset.json"
SHARD_EPISODES = 250


def write_dataset(directory: Path, episodes: Iterable[Episode], metadata: dict[str, Any]) -> None:
    """Write `episodes` one shard at a time. `directory` and its manifest appear only when all are written."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    stream = iter(episodes)
    shards: list[dict[str, Any]] = []
    with write_atomically(directory) as temporary_path:
        temporary_path.mkdir()
        while shard_episodes := list(islice(stream, SHARD_EPISODES)):
            path = temporary_path / f"shard-{len(shards):05}.npz"
            arrays = join_episodes(shard_episodes)
            np.savez_compressed(path, **arrays)  # type: ignore[arg-type]
            sizes = {
                "episodes": len(shard_episodes),
                "steps": int(arrays["length"].sum()),
                "bytes": path.stat().st_size,
            }
            shards.append({"file": path.name, **sizes, "sha256": hash_file(path)})
        totals = {name: sum(shard[name] for shard in shards) for name in ("episodes", "steps")}
        write_json(temporary_path / MANIFEST, {"format": FORMAT} | metadata | totals | {"shards": shards})


class Dataset:
    def __init__(self, directory: Path) -> None:
        if not (directory / MANIFEST).is_file():
            raise UserError(f"{directory} is not a complete dataset: it has no {MANIFEST}, which is written last.")
        self.directory = directory
        self.manifest_path = directory / MANIFEST
        self.manifest = read_versioned_json(self.manifest_path, FORMAT)
        self.shards: list[dict[str, Any]] = self.manifest["shards"]
        for shard in self.shards:
            path = directory / shard["file"]
            size = path.stat().st_size if path.is_file() else 0
            if size != shard["bytes"]:
                raise UserError(
                    f"{path} is truncated or missing: it has {size:,} bytes, and {MANIFEST} lists {shard['bytes']:,}."
                )

    @property
    def digest(self) -> str:
        return hash_bytes("".join(shard["sha256"] for shard in self.shards).encode())

    def read_shard(self, index: int) -> Arrays:
        path = self.directory / self.shards[index]["file"]
        content = path.read_bytes()
        if hash_bytes(content) != self.shards[index]["sha256"]:
            raise UserError(f"{path} is damaged: its checksum differs from the one in {MANIFEST}.")
        return dict(np.load(io.BytesIO(content)))
