#!/usr/bin/env bash
# Takes the arguments of `python src/main.py`, or `test`. First makes .venv, if it is missing or out of date.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv

# The copy is made last, so an interrupted install is finished by the next call.
if ! cmp -s "$root/requirements.txt" "$venv/requirements.txt"; then
  python=python$(<"$root/.python-version")
  "$python" -c '' 2> /dev/null || python=python3
  python=${PYTHON:-$python}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 14))'; then
    echo "error: commarl needs Python 3.14 or newer. Name one, as in: PYTHON=python3.14 $0" >&2
    exit 1
  fi
  echo "Installing into $venv (once; this takes a few minutes)" >&2
  "$python" -m venv "$venv"
  "$venv/bin/python" -m pip install --quiet --requirement "$root/requirements.txt" --editable "$root" >&2
  cp "$root/requirements.txt" "$venv/requirements.txt"
fi

if [[ ${1:-} == test ]]; then
  cd "$root"
  exec "$venv/bin/python" -m pytest "${@:2}"
fi
exec "$venv/bin/python" "$root/src/main.py" "$@"
