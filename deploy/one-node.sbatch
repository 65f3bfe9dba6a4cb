#!/bin/bash
# A run on one node of a Slurm cluster. Its arguments are those of `lofistream run`:
#   sbatch deploy/one-node.sbatch pipelines/cifar10.toml --out runs/cifar10
# The run takes its threads and memory budget from the allocation; `lofistream plan` sizes it.
# If the job reaches its time limit, submit the same line again: finished layers are kept.
#SBATCH --job-name=lofistream
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=01:00:00
set -euo pipefail

# Put lofistream on the PATH here, with `module load` or by activating an environment.

exec lofistream run "$@"
