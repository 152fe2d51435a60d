"""Replay buffers on disk, in immutable segments that are written during training and shared by its recovery points.

A recovery point holds only the episodes that are in no segment yet, so saving one is quick for any buffer size.
"""

import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypedDict

import torch

from commarl.data.replay_buffer import ReplayBuffer
from commarl.storage.checkpoint_writer import write_tensors
from commarl.storage.checkpoints import SEGMENTS, Checkpoint
from commarl.utils.files import write_atomically

SEGMENT_BYTES = 2**26


class Segment(TypedDict):
    file: str
    sha256: str
    end: int  # the number of episodes that its buffer had received when it was written


class ReplayArchive:
    def __init__(self, buffers: Sequence[ReplayBuffer] = ()) -> None:
        self.buffers = buffers
        self.segments: list[list[Segment]] = [[] for _ in buffers]  # those that each buffer still needs, oldest first

    def write_full_segments(self, models_directory: Path) -> bool:
        """Write a segment for each buffer that has enough new episodes. Returns whether there was one."""
        written = False
        for buffer, segments in zip(self.buffers, self.segments, strict=True):
            if buffer.unarchived_bytes < SEGMENT_BYTES:
                continue
            path = models_directory / SEGMENTS / f"{buffer.added_count}-{secrets.token_hex(4)}.th"
            with write_atomically(path) as temporary_path:
                checksum = write_tensors(buffer.export_unarchived(), temporary_path)
            buffer.mark_archived()
            segments.append(Segment(file=path.name, sha256=checksum, end=buffer.added_count))
            segments[:] = [segment for segment in segments if segment["end"] > buffer.added_count - buffer.capacity]
            written = True
        return written

    def get_checksums(self) -> dict[str, str]:
        return {segment["file"]: segment["sha256"] for segments in self.segments for segment in segments}

    def delete_unused_segments(self, models_directory: Path, referenced_files: Iterable[str]) -> None:
        """Keep the segments that the buffers currently need, and the `referenced_files` of recovery points."""
        used_files = {*referenced_files, *self.get_checksums()}
        for path in (models_directory / SEGMENTS).glob("*"):
            if path.name not in used_files:
                path.unlink()

    def restore(self, recovery_point: Checkpoint, state: dict[str, Any]) -> None:
        """Load the archived episodes into the buffers, which must have loaded their own part of `state` first."""
        self.segments = state.get("segments", self.segments)
        for buffer, segments in zip(self.buffers, self.segments, strict=True):
            paths = (recovery_point.directory.parent / SEGMENTS / segment["file"] for segment in segments)
            buffer.restore_archived(torch.load(path, weights_only=True) for path in paths)
