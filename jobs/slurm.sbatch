#!/bin/bash
# A run on Slurm. From the project's folder, with its environment active and both on a shared file system:
#
#   sbatch --nodes=4 jobs/slurm.sbatch train jobs/sd15-lora.yaml data.path=/shared/photos output=/shared/runs/fox
#
# The arguments are those of `orchestrator`. Five minutes before the time limit the run takes a checkpoint and stops, as
# it does on `scancel --batch --signal=USR1 JOB`. The same submission carries on.
#SBATCH --job-name=orchestrator
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --gpus-per-node=1
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
set -euo pipefail
: "${1:?Give the arguments of orchestrator, such as: train jobs/sd15-lora.yaml}"

# Each job has a token and ports of its own, since it may share a node with another.
# For Prometheus, which needs the token, submit with a RAY_AUTH_TOKEN of your own.
RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN:-$(python -c 'import secrets; print(secrets.token_hex(32))')}
export RAY_AUTH_TOKEN
port=$((20000 + SLURM_JOB_ID % 4000 * 3))
# Ray fails on the files that another user's Ray has left in /tmp/ray, and a site's TMPDIR may be too long for a socket.
export RAY_TMPDIR=${RAY_TMPDIR:-/tmp/ray-$UID}

# Ray would count the whole node's CPUs, GPUs and memory. Its object store gets the usual 30% of the job's megabytes.
start=(python jobs/start_cluster.py --nodes="$SLURM_JOB_NUM_NODES" --port="$port")
start+=(--num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}")
if ((${SLURM_MEM_PER_NODE:-0})); then
    start+=(--object-store-memory=$((SLURM_MEM_PER_NODE * 300000)))
fi

head=$(hostname)
if ((others = SLURM_JOB_NUM_NODES - 1)); then
    elsewhere=(srun --exclude="$SLURMD_NODENAME" --cpus-per-task="$SLURM_CPUS_PER_TASK")
    # Another node looks the head up, because a host often knows its own name as 127.0.1.1.
    look_up='import socket, sys; print(socket.gethostbyname(sys.argv[1]))'
    head=$("${elsewhere[@]}" --nodes=1 --ntasks=1 python -c "$look_up" "$head")
    # The run outlives a lost node, so the other nodes must too.
    "${elsewhere[@]}" --nodes="$others" --ntasks="$others" --kill-on-bad-exit=0 --wait=0 --no-kill \
        "${start[@]}" --head="$head" &
fi
exec "${start[@]}" --head="$head" --dashboard-port=$((port + 1)) --ray-client-server-port=$((port + 2)) \
    -- python -m orchestrator "$@"
