#!/bin/bash
# Ends a hung job, and requeues it without the nodes that held it up. The script must resume by itself.
# Usage: sbatch --nodes=4 --gpus-per-node=8 --cpus-per-task=64 requeue.sbatch train.py [ARGUMENT...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append

MAX_RESTARTS=3
export MASTER_ADDR=$(scontrol show hostnames | head -1) MASTER_PORT=29500
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

# `run` exits with 75 after --stop-on, but srun may return another task's code, so a file records it.
export HUNG=$PWD/.collexport-hung-$SLURM_JOB_ID
srun --kill-on-bad-exit bash -c '
  eval "$(collexport doctor --export)"
  collexport run --stop-on hang -- torchrun \
    --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" "$@"
  code=$?
  ((code != 75)) || touch "$HUNG"
  exit $code
' bash "$@"
code=$?
if ! rm "$HUNG" 2>/dev/null || ((${SLURM_RESTART_COUNT:-0} >= MAX_RESTARTS)); then
  exit $code
fi

# Ranks that wait for each other, or that are on most nodes, point to the program and not to a node.
earlier=$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %x)
excluded=$(collexport status --job "$SLURM_JOB_ID" --json | python3 -c '
import json, sys
findings = json.load(sys.stdin)["findings"]
nodes = {node for f in findings if f["kind"] == "hang" and "cycle" not in f["evidence"] for node in f["nodes"]}
print(",".join(filter(None, [sys.argv[1], *sorted(nodes if 2 * len(nodes) <= int(sys.argv[2]) else ())])))
' "$earlier" "$SLURM_NNODES") || excluded=$earlier

# Slurm ends this script as it requeues the job, and only a job that waits can have its nodes changed.
trap '' TERM
scontrol requeuehold "$SLURM_JOB_ID"
scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="$excluded"
scontrol release "$SLURM_JOB_ID"
