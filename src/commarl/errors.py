"""Errors that the user can fix, and helpers that format their messages."""

import re
import sys
from collections.abc import Iterable
from difflib import get_close_matches

MAX_LISTED_CHOICES = 12
MIN_SIMILARITY = 0.7  # difflib's ratio; below it, unrelated words match


class UserError(Exception):
    """Invalid input. The command line prints only the message, without a traceback."""


def require_supported_platform() -> None:
    if sys.platform == "win32":
        raise UserError("commarl runs on Linux. On Windows, use WSL 2 or the Docker image.")


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Suggest the choice most similar to `word`. List all `choices` if they are few or none is similar."""
    names = sorted(set(choices))
    names_by_casefold = {name.casefold(): name for name in names}
    nearest = get_close_matches(word.casefold(), names_by_casefold, n=1, cutoff=MIN_SIMILARITY)
    if not nearest:  # transposed letters, which count heavily in a short name
        nearest = [name for name in names_by_casefold if sorted(name) == sorted(word.casefold())]
    if not nearest:  # a name that lacks its group or has an extra suffix, as `threshold` for `gate.threshold`
        words = _split_words(word.casefold())
        related = [name for name in names_by_casefold if words <= _split_words(name) or _split_words(name) <= words]
        nearest = get_close_matches(word.casefold(), related, n=1, cutoff=0.4)
    sentences = [f"Did you mean '{names_by_casefold[nearest[0]]}'?"] if nearest else []
    if not nearest or len(names) <= MAX_LISTED_CHOICES:
        sentences.append(f"Choices: {', '.join(names)}.")
    return " ".join(sentences)


def _split_words(name: str) -> set[str]:
    return set(re.split(r"[._\s-]+", name))


def format_unknown_name(kind: str, word: str, choices: Iterable[str]) -> str:
    return f"unknown {kind} '{word}'. {format_suggestion(word, choices)}"
