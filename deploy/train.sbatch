#!/bin/bash
# A job that saves before its time runs out, requeues itself, and resumes. Each node starts its own daemon.
#   CKPTD_STORE=/shared/checkpoints sbatch deploy/train.sbatch deploy/train.py
# torchrun's options are those of torch 2.13. ckptd's docs/daemon.md says what to change for an older one.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${CKPTD_STORE:?set it to a folder that every node shares, or to a URL like s3://bucket/prefix}"
: "${1:?name the training script}"
# Each wait is longer than the one inside it: 300 s of warning, 240 s for torchrun's workers, 60 s for a drain.
export CKPTD_STORE CKPTD_DRAIN=60s

# scancel passes the warning to the step, where client.should_stop() hears it and the daemon ignores it.
out_of_time=false
trap 'out_of_time=true; scancel --signal=USR1 "$SLURM_JOB_ID" || true' USR1
# On preemption Slurm signals the step and requeues the job by itself. This shell has only to outlive the last save.
trap : TERM

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
srun torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${RANKS_PER_NODE:-auto}" --max-restarts=3 \
    --rdzv-backend=c10d --rdzv-endpoint="${nodes%%$'\n'*}:${MASTER_PORT:-29500}" --rdzv-id="$SLURM_JOB_ID" \
    --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 --shutdown-timeout=240 \
    "$@" &
step=$!

# A trapped signal ends a wait early.
while kill -0 "$step" 2>/dev/null; do
    wait "$step" || true
done
if "$out_of_time"; then
    scontrol requeue "$SLURM_JOB_ID"
else
    wait "$step"
fi
