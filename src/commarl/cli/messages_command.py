"""`commarl messages RUN ... --out OUT`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from commarl.cli.arguments import split_overrides
from commarl.errors import UserError

# The default levels and the help text of each channel impairment.
IMPAIRMENT_OPTIONS = {
    "drop": ("0.25,0.5,0.75,0.9", "probabilities that a link is dropped"),
    "delay": ("1,2,4,8", "message delays, in steps"),
    "quantise": ("1,2,4,8", "bits per message dimension"),
    "range": ("1,2,4,8", "communication ranges, in map units"),
}


def configure_parser(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s RUN ... [--out OUT] [options] [with KEY=VALUE ...]"
    parser.epilog = "An empty list, as in --range=, skips that impairment."
    parser.add_argument(
        "positionals",
        nargs="+",
        metavar="RUN",
        help="run directories, then overrides for all of them, as in: with test_nepisode=500",
    )
    parser.add_argument("--out", type=Path, default="messages", help="a new output directory (%(default)s)")
    for impairment, (default, description) in IMPAIRMENT_OPTIONS.items():
        parser.add_argument(f"--{impairment}", default=default, metavar="LIST", help=f"{description} (%(default)s)")


def run_command(arguments: Namespace) -> int:
    from commarl.cli.console_logger import ConsoleLogger
    from commarl.runtime.process import retain_freed_memory
    from commarl.studies.messages.analysis import analyze_messages

    run_paths, overrides = split_overrides(arguments.positionals)
    runs = [Path(path) for path in run_paths]
    if not runs or any("=" in run.name and not run.exists() for run in runs):
        raise UserError("expected RUN ... [with KEY=VALUE ...], with the settings after the word 'with'.")
    levels = {name: getattr(arguments, name).strip("[] ").replace(",", " ").split() for name in IMPAIRMENT_OPTIONS}
    retain_freed_memory()
    with ConsoleLogger() as logger:
        analyze_messages(runs, overrides, levels, arguments.out.expanduser(), logger)
    return 0
