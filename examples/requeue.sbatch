#!/bin/bash
# Trains examples/many_ranks.py under Slurm, in as many turns as it needs. From the checkout:
#
#     sbatch examples/requeue.sbatch [--out DIR] [--epochs N]
#
# Each task is a rank. For GPUs, give sbatch something like
# --nodes=2 --ntasks-per-node=8 --gpus-per-node=8. DIR must be one that all nodes reach.

#SBATCH --nodes=1 --ntasks-per-node=2 --cpus-per-task=2
#SBATCH --time=4:00:00
#SBATCH --requeue --open-mode=append

set -euo pipefail
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK

# Less than --time, by enough to start Python, finish an iteration and an evaluation, and save.
limit=3:50:00
# A file, since an exit status other than 0 would make srun kill the ranks that are still closing.
unfinished=unfinished-$SLURM_JOB_ID

# If a rank crashes, srun ends the others, and this script ends here with its status.
# Some versions of srun do not take --cpus-per-task over from the job.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    python examples/many_ranks.py --time-limit="$limit" --touch-if-unfinished="$unfinished" "$@"

if [ -e "$unfinished" ]; then
    rm "$unfinished"
    scontrol requeue "$SLURM_JOB_ID"
fi
