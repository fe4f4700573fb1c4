#!/bin/bash
# Usage: sbatch --nodes=4 --gpus-per-node=8 --cpus-per-task=64 train.sbatch train.py [ARGUMENT...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1

export MASTER_ADDR=$(scontrol show hostnames | head -1) MASTER_PORT=29500
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

srun --kill-on-bad-exit bash -c '
  eval "$(collexport doctor --export)"
  exec collexport run -- torchrun \
    --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" "$@"
' bash "$@"
