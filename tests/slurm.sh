#!/usr/bin/env bash
# Start a one-node Slurm, run a command against it, and stop it:
#     sudo tests/slurm.sh .venv/bin/pytest tests/studies/test_sweep_slurm.py
# It lives in namespaces of its own, where loopback is the only network and no process outlasts the command.
# Needs Debian's slurm-wlm and iproute2.
set -euo pipefail

if [[ $# -eq 0 || $EUID -ne 0 ]] || ! command -v slurmctld ip >/dev/null; then
    echo "usage, as root, after 'apt-get install slurm-wlm iproute2': $0 COMMAND..." >&2
    exit 2
fi
if [[ -z ${COMMARL_TEST_SLURM:-} ]]; then
    COMMARL_TEST_SLURM=$(mktemp -d)
    export COMMARL_TEST_SLURM
    trap 'rm -rf "$COMMARL_TEST_SLURM"' EXIT
    unshare --net --uts --pid --fork --kill-child --mount-proc "$0" "$@"
    exit
fi

directory=$COMMARL_TEST_SLURM
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo # with 127.0.0.1 alone, glibc takes IPv4 to be absent and resolves nothing

export SLURM_CONF=$directory/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=commarl
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$directory/munge.socket,cred_expire=10
StateSaveLocation=$directory/state
SlurmdSpoolDir=$directory/spool
SlurmctldPidFile=$directory/slurmctld.pid
SlurmdPidFile=$directory/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=$(nproc --all)
PartitionName=main Nodes=localhost Default=YES MaxTime=INFINITE State=UP
END
mkdir "$directory/state" "$directory/spool"
mungekey --create --keyfile="$directory/munge.key"
munged --force --socket="$directory/munge.socket" --key-file="$directory/munge.key" --pid-file="$directory/munged.pid" \
    --log-file="$directory/munged.log" --seed-file="$directory/munged.seed" 2>/dev/null
slurmctld -D >"$directory/slurmctld.log" 2>&1 &
slurmd -D >"$directory/slurmd.log" 2>&1 &

for _ in $(seq 60); do
    if [[ $(sinfo --noheader --format=%t 2>/dev/null) == idle ]]; then
        "$@"
        exit
    fi
    sleep 1
done
tail "$directory"/*.log >&2
echo "Slurm did not start." >&2
exit 1
