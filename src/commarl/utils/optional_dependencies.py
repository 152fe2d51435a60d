"""Optional packages."""

import importlib
import importlib.util
import shlex
import sys
from types import ModuleType

from commarl.errors import UserError


def format_install_command(extra: str) -> str:
    return f'pip install -e ".[{extra}]"'


def format_installer_hint(script: str) -> str:
    """Return the instruction to run `script`, for a package that pip alone cannot install."""
    return f"In commarl's source directory, run: ./{script} {shlex.quote(sys.executable)}"


def import_optional(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise a UserError that names the `extra` to install."""
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        raise UserError(
            f"this needs the package {package}. In commarl's source directory, run: {format_install_command(extra)}"
        )
    return importlib.import_module(module)
