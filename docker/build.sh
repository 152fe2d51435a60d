#!/usr/bin/env bash
# Builds the image commarl:small, or commarl:full with the StarCraft II clients and football.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
target=${1:-small}
if [[ $target != small && $target != full ]]; then
  echo "usage: $0 [small | full] [OPTIONS OF docker build]" >&2
  exit 2
fi
exec docker build --file "$root/docker/Dockerfile" --target "$target" --tag "commarl:$target" "${@:2}" "$root"
