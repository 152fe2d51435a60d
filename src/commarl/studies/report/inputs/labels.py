"""Formatting settings as short labels, and sort keys for them."""

import re
from collections.abc import Mapping
from typing import Any


def shorten_key(key: str) -> str:
    return key.removeprefix("env_args.")


def format_value(value: Any) -> str:
    if value is None or value == "":
        return "none"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if value >= 10_000 and value % 1000 == 0:
        return format_count(value)
    return f"{value:.10g}"


def format_count(count: float) -> str:
    if count >= 1e6:
        return f"{count / 1e6:.5g}M"
    if count >= 1e3:
        return f"{count / 1e3:.5g}k"
    return f"{count:.5g}"


def format_settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{shorten_key(key)}={format_value(value)}" for key, value in settings.items())


def join_labels(*labels: str) -> str:
    """Join the non-empty `labels` with commas."""
    return ", ".join(filter(None, labels))


def get_mixed_sort_key(value: Any) -> tuple[int, float, str]:
    """Sort None first, then numbers, then everything else as text."""
    if value is None:
        return 0, 0, ""
    if isinstance(value, int | float):
        return 1, value, ""
    return 2, 0, str(value)


def get_natural_sort_key(text: str) -> list[Any]:
    """Compare embedded numbers by value, so that 5m sorts before 10m."""
    tokens = re.split(r"(\d+(?:\.\d+)?)", text)  # the numbers are at the odd indices
    return [float(token) if index % 2 else token for index, token in enumerate(tokens)]
