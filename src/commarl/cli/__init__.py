"""The command-line interface: argument parsing and console output only."""

import gc
import importlib
import sys
from collections.abc import Sequence
from types import ModuleType

from commarl.cli.arguments import parse_arguments
from commarl.errors import UserError, require_supported_platform


def main(argv: Sequence[str] | None = None) -> int:
    try:
        require_supported_platform()
        arguments = parse_arguments(sys.argv[1:] if argv is None else list(argv))
        if "run_command" in arguments:
            return arguments.run_command(arguments)
        _import_experiment_commands().dispatch_command(arguments)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _import_experiment_commands() -> ModuleType:
    """Import `commands` lazily, because it imports torch, which would delay --help.

    The imported objects live until the process exits, so they are excluded from garbage collection.
    """
    module_name = "commarl.cli.commands"
    if module_name not in sys.modules:
        gc.disable()
        try:
            importlib.import_module(module_name)
        finally:
            gc.freeze()
            gc.enable()
    return sys.modules[module_name]
