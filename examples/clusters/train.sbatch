#!/bin/bash
# Trains until the run is finished, however many time limits that takes:
#
#     sbatch examples/clusters/train.sbatch --config my.toml --device cuda
#
# The arguments go to `trainer` at every restart, so leave out --overwrite. The run folder must be
# on a shared disk, since the next start may get other machines.
#
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --time=04:00:00
#
# One task a GPU. Not --gpus-per-task, which hides a machine's other GPUs from NCCL. For one task a
# machine, make these 4, 1 and 16, and give `trainer` --ranks 4.
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=4
#
# Five minutes to save in. With no `B:` the warning goes to the tasks, and not to this shell or to
# srun, which would kill them. `scancel --signal=TERM JOB` does the same by hand.
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail

TRAINER_SECRET=$(head -c 24 /dev/urandom | base64)
export TRAINER_SECRET

# There is no trap: a plain `scancel` sends SIGTERM to this shell too, and must end it before it
# requeues. So does preemption with no grace time, after which Slurm itself requeues if its
# PreemptMode says so. Either way the tasks have KillWait, 30 seconds by default, to save in.
status=0
srun --export=ALL --cpus-per-task="$SLURM_CPUS_PER_TASK" trainer "$@" || status=$?

# 143 is a stop with a checkpoint. Bad input (2) or a fault (3) would only come again.
if ((status == 143)); then
    scontrol requeue "$SLURM_JOB_ID"
else
    exit "$status"
fi
