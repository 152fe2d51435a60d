#!/usr/bin/env bash
# Runs commarl in a container, as you and in the current directory.
set -euo pipefail

usage() {
  cat << END
usage: $0 [OPTIONS] ARGUMENTS OF commarl
  --full         the image with the StarCraft II clients and football
  --game DIR     where StarCraft II is; implies --full (default: \$SC2PATH or ~/StarCraftII)
  --gpus LIST    0, 0,2, all or none (default: \$CUDA_VISIBLE_DEVICES, or all if there is a driver)
  --results DIR  the directory that runs see as ./results
END
}

fail() {
  echo "error: $*" >&2
  exit 1
}

# Docker reads a mount as a line of CSV.
share() {
  options+=(--mount "type=bind,\"source=${1//\"/\"\"}\",\"target=${2//\"/\"\"}\"")
}

target=small game='' results=results
gpus=${CUDA_VISIBLE_DEVICES-$(command -v nvidia-smi > /dev/null && echo all || echo none)}
while (($#)); do
  case $1 in
    --game=* | --gpus=* | --results=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
    --full) target=full && shift ;;
    --game) target=full game=${2:?needs a directory} && shift 2 ;;
    --gpus) gpus=${2:?needs a list} && shift 2 ;;
    --results) results=${2:?needs a directory} && shift 2 ;;
    -h | --help) usage && exit ;;
    *) break ;;
  esac
done
(($#)) || { usage >&2 && exit 2; }

# Without this check, Docker would look for the name in a public registry.
docker image inspect "commarl:$target" > /dev/null || fail "build the image first: $(dirname "$0")/build.sh $target"

# A stopped run saves within 10 seconds, which is all that Docker would otherwise wait.
options=(--rm --init --shm-size 8g --stop-timeout 30 --workdir "$PWD")

# A rootless engine maps the container's root to the host's user, and any other id to one that cannot write the mounts.
rootless_pattern='"name=rootless"|"rootless": ?true' # Docker's format, then Podman's
engine_info=$(docker info --format '{{json .}}')
if [[ ! $engine_info =~ $rootless_pattern ]]; then
  options+=(--user "$(id -u):$(id -g)")
fi

# Forwarded by name, which keeps WANDB_API_KEY out of the process list.
for name in "${!WANDB_@}"; do
  case $name in
    *_DIR | *_FILE | *_PATH | *_PATHS | *_ROOT | *_EXECUTABLE | WANDB_SERVICE) ;; # these refer to the host
    *) options+=(--env "$name") ;;
  esac
done

if [[ -t 0 && -t 1 ]]; then
  options+=(--interactive --tty)
fi
case $gpus in
  none | '' | -1) ;;
  all) options+=(--gpus all) ;;
  *) options+=(--gpus "\"device=$gpus\"") ;;
esac

if [[ $target == full ]]; then
  directory=${game:-${SC2PATH:-$HOME/StarCraftII}}
  if [[ -d $directory ]]; then
    share "$(realpath -- "$directory")" /opt/StarCraftII
  elif [[ -n $game || -n ${SC2PATH:-} ]]; then
    fail "there is no directory $directory. Install the game with ./install_sc2.sh, or name its directory with --game."
  fi
fi

# Made here, since Docker would make them as root. The home directory keeps compiled kernels between runs.
home=${XDG_CACHE_HOME:-$HOME/.cache}/commarl/docker
mkdir -p -- results "$results" "$home"
share "$PWD" "$PWD"
share "$(realpath -- "$results")" "$PWD/results"
share "$home" /home/commarl

exec docker run "${options[@]}" "commarl:$target" "$@"
