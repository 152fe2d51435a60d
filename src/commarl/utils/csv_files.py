"""Writing CSV files, with text escaped so that a spreadsheet does not evaluate it as a formula."""

import csv
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from commarl.utils.files import write_atomically


def write_csv(path: Path, records: Sequence[Mapping[str, Any]]) -> None:
    keys = list(dict.fromkeys(key for record in records for key in record))
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="replace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_format_cell, keys))
        writer.writerows([_format_cell(record.get(key)) for key in keys] for record in records)


def _format_cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.12g}" if math.isfinite(value) else None
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
