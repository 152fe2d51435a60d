"""Atomic file writes: neither a concurrent reader nor a crash exposes a partial file."""

import errno
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from commarl.errors import UserError


def make_temporary_path(path: Path) -> Path:
    """Return a hidden sibling of `path`. The name is random, because containers that share a volume reuse PIDs."""
    return path.with_name(f".draft-{secrets.token_hex(4)}-{path.name}")


@contextmanager
def write_atomically(path: Path, replace_directory: bool = False) -> Iterator[Path]:
    """Yield a temporary path for a file or directory. If the block succeeds, sync it and rename it to `path`."""
    temporary_path = make_temporary_path(path)
    try:
        yield temporary_path
        for written_path in (*temporary_path.rglob("*"), temporary_path):
            sync_to_disk(written_path)
        replaced_path = make_temporary_path(path)
        if replace_directory and path.exists():  # only now, when its replacement is complete on disk
            path.rename(replaced_path)
        temporary_path.replace(path)  # fails if `path` is a non-empty directory
        sync_to_disk(path.parent)
        shutil.rmtree(replaced_path, ignore_errors=True)
    except OSError as error:
        error.filename = error.filename or str(path)  # the error of a failed write has no filename
        raise
    finally:
        _delete_path(temporary_path)


def sync_to_disk(path: Path) -> None:
    """Flush a file's contents or a directory's entries to disk, so that they survive a power failure."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems return EINVAL for a directory
            raise
    finally:
        os.close(descriptor)


def remove_directory(path: Path) -> None:
    """Delete a directory atomically, by renaming it first."""
    _delete_path(path.rename(make_temporary_path(path)))


def remove_temporary_files(directory: Path, name: str = "*") -> None:
    """Delete the temporary files that a killed writer left in `directory`. The caller must be the only writer."""
    for temporary_path in directory.glob(f".draft-*-{name}"):
        _delete_path(temporary_path)


def _delete_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def append_text(path: Path, text: str) -> None:
    """Append all of `text` to `path`, or none of it if the write fails, as on a full disk."""
    with path.open("ab", buffering=0) as file:
        original_size = file.tell()
        remaining_bytes = text.encode()
        try:
            while remaining_bytes:
                remaining_bytes = remaining_bytes[file.write(remaining_bytes) :]
        except OSError as error:
            error.filename = str(path)
            file.truncate(original_size)
            raise


def find_newest_directory_with(name: str, directory: Path) -> Path | None:
    """Return the directory with the most recently modified file `name`, up to four levels below `directory`.

    That is the depth of a run directory below the results directory.
    """
    matches = [path for depth in range(1, 5) for path in directory.glob("*/" * depth + name)]
    return max(matches, key=lambda path: path.stat().st_mtime).parent if matches else None


def write_json(path: Path, content: Any, indent: int | None = 1) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=indent, default=str) + "\n", encoding="utf-8")


class CorruptFileError(UserError):
    """A file that commarl wrote is missing, unreadable or altered."""


def read_versioned_json(path: Path, version: int) -> dict[str, Any]:
    """Read a JSON file that commarl wrote. Raise UserError if its format is newer than `version`."""
    try:
        content = json.loads(path.read_bytes())
        stored_version = content["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CorruptFileError(f"cannot read {path}: {error}") from None
    if stored_version not in range(1, version + 1):
        raise UserError(f"{path} has format {stored_version}, and this release reads {version}. Upgrade commarl.")
    return content
