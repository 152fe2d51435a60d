"""The trained policies that ship with the package. `pretrained:NAME` is accepted wherever a run directory is."""

from pathlib import Path

from commarl.errors import UserError, format_unknown_name

PREFIX = "pretrained:"
PRETRAINED_DIRECTORY = Path(__file__).parents[1] / "pretrained"


def list_pretrained_names() -> list[str]:
    return sorted(path.parent.name for path in PRETRAINED_DIRECTORY.glob("*/config.json"))


def resolve_run_path(run: str | Path) -> Path:
    """Return the directory for `run`, which is a path or `pretrained:NAME`."""
    if not str(run).startswith(PREFIX):
        return Path(run).expanduser()
    name = str(run).removeprefix(PREFIX)
    if name not in list_pretrained_names():
        raise UserError(format_unknown_name("pretrained policy", name, list_pretrained_names()))
    return PRETRAINED_DIRECTORY / name
