#!/usr/bin/env bash
# sbatch examples/slurm.sh DATASET RUN_FOLDER, both on a shared file system. Submit it again to go on.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --requeue
set -euo pipefail

WORKERS=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed 's/.*/"&:12345"/' | paste -sd,)
export WORKERS
srun --kill-on-bad-exit bash -c '
    task="{\"type\": \"worker\", \"index\": $SLURM_NODEID}"
    export TF_CONFIG="{\"cluster\": {\"worker\": [$WORKERS]}, \"task\": $task}"
    exec kdet train --model retinanet --data "$1" --out "$2" --resume
' kdet "$1" "$2"
