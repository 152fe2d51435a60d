#!/usr/bin/env bash
# Installs the SMAC and SMACv2 clients, from their repositories: smac on PyPI is an unrelated package.
# Usage: ./install_sc2_clients.sh [PYTHON]
# PYTHON defaults to that of the active environment, or else of the .venv that run.sh makes.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
python=${1:-${VIRTUAL_ENV:-${CONDA_PREFIX:-$root/.venv}}/bin/python}

# Their declared dependencies bring pygame, which has no wheel for Python 3.14, and a protobuf too old for wandb.
"$python" -m pip install --quiet \
  absl-py==2.5.1 portpicker==1.6.0 s2clientprotocol==5.0.17.98310.0 websocket-client==1.9.2
"$python" -m pip install --quiet --no-deps pysc2==4.0.0 \
  git+https://github.com/oxwhirl/smac.git@d6aab33f76abc3849c50463a8592a84f59a5ef84 \
  git+https://github.com/oxwhirl/smacv2.git@577ab5a2cff2391f8df582da5731ea9cd6adf3c6
echo "The SMAC and SMACv2 clients are installed for $python"
