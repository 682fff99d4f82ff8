#!/bin/bash
# Trains on two machines of a Slurm cluster, over as many time limits as it takes:
#     sbatch examples/slurm.sh /shared/mixer --model=mixer_long
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=4 --cpus-per-task=16
#SBATCH --time=04:00:00 --signal=TERM@120 --requeue --open-mode=append

workdir=$1
shift
if [ -e "$workdir/config.yaml" ]; then
  set -- "$@" --resume
fi
HOSTS=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed 's/.*/"&:2222"/' | paste -sd,)
export HOSTS

# Some versions of srun do not inherit the number of cores.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c '
  export TF_CONFIG="{\"cluster\": {\"worker\": [$HOSTS]},
                     \"task\": {\"type\": \"worker\", \"index\": $SLURM_PROCID}}"
  exec python run.py "$@"' - --workdir="$workdir" "$@"
status=$?

# Two minutes before the time limit the workers get SIGTERM, save, and exit with 143.
# Slurm does not requeue such a job by itself.
if [ "$status" = 143 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
