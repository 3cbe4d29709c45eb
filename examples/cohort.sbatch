#!/bin/bash
# A cohort as a Slurm job array, one GPU a job:  sbatch cohort.sbatch SLIDES OUT [options of virtstain infer]
# Submit it again after a time limit, a failure or new slides: only what is unfinished is done.
#SBATCH --job-name=virtstain
#SBATCH --array=0-7
#SBATCH --gpus=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=32G
#SBATCH --time=08:00:00
#SBATCH --requeue

# The size of the array above. It is fixed here, so that --array=3 can repeat one job.
shards=8

virtstain infer "$1" --out "$2" --shard "$SLURM_ARRAY_TASK_ID/$shards" "${@:3}"
