"""The lofistream command with rounds of milliseconds and a checkpoint after most of them, so that
a small job has as many ways to be broken as a long one."""

from lofistream.cli.main import main
from lofistream.engine import checkpoints, planner, rates

if __name__ == "__main__":
    planner.ROUND_SECONDS, checkpoints.SAVE_SECONDS, checkpoints.MOST_SHARE = 4e-3, 0.05, 0.5
    rates.TASK_SECONDS, rates.NETWORK = {"threads": 0, "cluster": 0}, 1e18
    main()
