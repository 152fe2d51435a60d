"""`commarl doctor`."""

import logging
from argparse import ArgumentParser, Namespace

STATUS_STYLES = {"ok": "green", "absent": "dim", "broken": "bold red"}
COMPONENT_WIDTH = 15
STATUS_WIDTH = 8


def configure_parser(parser: ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if a component is broken. An absent optional component is not an error."


def run_command(arguments: Namespace) -> int:
    from rich.console import Console
    from rich.text import Text

    from commarl.cli.diagnostics import run_checks

    console = Console(soft_wrap=True)  # a hard-wrapped install command could not be pasted into a shell
    logging.getLogger("commarl").addHandler(logging.NullHandler())  # the check results repeat the logged warnings
    exit_status = 0
    for result in run_checks():
        status = Text(result.status.ljust(STATUS_WIDTH), style=STATUS_STYLES[result.status])
        detail = result.detail.replace("\n", "\n" + " " * (COMPONENT_WIDTH + STATUS_WIDTH))
        console.print(Text.assemble(result.component.ljust(COMPONENT_WIDTH), status, detail))
        if result.status == "broken":
            exit_status = 1
    return exit_status
