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

# If Slurm killed the other nodes' tasks at the first exit, srun would not return their 75.
srun --kill-on-bad-exit=0 bash -c '
  eval "$(collexport doctor --export)"
  exec collexport run --stop-on hang -- torchrun \
    --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" "$@"
' bash "$@"
code=$?
if ((code != 75 || ${SLURM_RESTART_COUNT:-0} >= MAX_RESTARTS)); then
  exit $code
fi

earlier=$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %x)
excluded=$(collexport status --job "$SLURM_JOB_ID" --json | python3 -c '
import json, sys
hangs = [finding for finding in json.load(sys.stdin)["findings"] if finding["kind"] == "hang"]
print(",".join(sorted({node for hang in hangs for node in hang["nodes"]}.union(sys.argv[1:]) - {""})))
' "$earlier")

# Slurm ends this script as it requeues the job, and only a job that waits can have its nodes changed.
trap '' TERM
scontrol requeuehold "$SLURM_JOB_ID"
scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="$excluded"
scontrol release "$SLURM_JOB_ID"
