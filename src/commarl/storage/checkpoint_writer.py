"""Writing a checkpoint directory atomically, with a checksum for each file."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch

from commarl.storage.checkpoints import FORMAT, MANIFEST
from commarl.storage.identity import hash_json_in_order
from commarl.utils.files import write_atomically, write_json

CHUNK_BYTES = 2**26  # per write call; a signal is handled only between calls


def save_checkpoint(directory: Path, contents: Mapping[str, Any], manifest: dict[str, Any]) -> None:
    """`contents` maps file names, which may include a subdirectory, to tensors in plain containers."""
    with write_atomically(directory, replace_directory=True) as temporary_path:
        files = {name: write_tensors(content, temporary_path / name) for name, content in contents.items()}
        # Without replay segments the checkpoint is in format 1, which earlier releases can read.
        manifest = {"format": FORMAT if manifest.get("segments") else 1} | manifest | {"files": files}
        write_json(temporary_path / MANIFEST, manifest | {"sha256": hash_json_in_order(manifest)})


def write_tensors(content: Any, path: Path) -> str:
    """Save `content` with `torch.save`, and return the file's SHA-256 checksum."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        writer = _HashingWriter(file)
        try:
            torch.save(content, writer)  # type: ignore[arg-type]
        except RuntimeError as error:  # torch fails again while it closes the archive, which hides the cause
            raise error.__context__ or error from None
    return writer.hash.hexdigest()


class _HashingWriter:
    """Hashes the bytes that it writes. Writes in chunks, because a long system call would delay signal handling."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.hash = hashlib.sha256()
        self.flush = file.flush

    def write(self, data: memoryview) -> None:
        for start in range(0, len(data), CHUNK_BYTES):
            if start:
                os.fsync(self.file.fileno())
            chunk = data[start : start + CHUNK_BYTES]
            self.hash.update(chunk)
            self.file.write(chunk)
