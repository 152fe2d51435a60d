#!/usr/bin/env bash
# Runs install_sc2_clients.sh, unless one of its repositories is unreachable. Any other failure is an error.
# Usage: .ci/install_clients.sh PYTHON [TIMEOUT_SECONDS]
set -euo pipefail
installer=$(dirname "${BASH_SOURCE[0]}")/../install_sc2_clients.sh
python=$1
timeout_seconds=${2:-15}
# What git prints when DNS, the network, a filtering proxy or a server outage is the cause.
network_errors='Could not resolve|Failed to connect|timed out|Connection reset|Empty reply|non-properly terminated'
network_errors+='|CONNECT tunnel failed|from proxy after CONNECT|returned error: (403|407|429|5[0-9][0-9])'
export GIT_TERMINAL_PROMPT=0

repositories=$(grep -o 'https://[^@ ]*\.git' "$installer")
for repository in $repositories; do
  status=0
  output=$(LC_ALL=C timeout "$timeout_seconds" git ls-remote "$repository" HEAD 2>&1) || status=$?
  if ((status == 0)); then
    continue
  fi
  if ((status == 124)); then
    output="timed out after $timeout_seconds seconds"
  fi
  if [[ ! $output =~ $network_errors ]]; then
    echo "error: git ls-remote $repository failed: $output" >&2
    exit 1
  fi
  echo "SKIPPED: the SMAC clients were not installed, because $repository is unreachable ($output)."
  echo "Without them, tests/envs/test_starcraft_clients.py does not run."
  exit 0
done
exec "$installer" "$python"
