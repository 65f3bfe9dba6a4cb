"""A Lanczos pass on a cluster: its tasks, bytes and processor time.  Arguments: STORE WORKERS"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from distributed import Client

from lofistream.engine.execution import Execution
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass
from lofistream.engine.planner import plan_passes
from lofistream.engine.stream import Stream
from lofistream.features.weights import Weigh
from lofistream.sums.moments import Product

PASSES = 2


def meter():
    """This process's bytes received and sent, and its processor time, so far."""
    from distributed.comm import tcp

    if not hasattr(tcp, "counted"):
        decode, encode, tcp.counted = tcp.from_frames, tcp.to_frames, [0, 0]

        def count(way, frames):
            tcp.counted[way] += sum(memoryview(frame).nbytes for frame in frames)
            return frames

        async def encoding(*arguments, **options):
            return count(1, await encode(*arguments, **options))

        tcp.from_frames = lambda frames, **options: decode(count(0, frames), **options)
        tcp.to_frames = encoding
    return np.array([*tcp.counted, time.process_time()])


def readings(client):
    tasks = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
    workers = np.array([found for _, found in sorted(client.run(meter).items())])
    return tasks, meter(), client.run_on_scheduler(meter), workers


def dask(stack, program, *options):
    command = [sys.executable, "-m", f"distributed.cli.{program}", "--host=127.0.0.1", *options]
    quiet = ["--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    process = stack.enter_context(subprocess.Popen(command + quiet, stderr=subprocess.DEVNULL))
    stack.callback(process.kill)


if __name__ == "__main__":
    features, count = Features(open_data(sys.argv[1]), (Weigh(),)), int(sys.argv[2])
    block = np.ones((features.fields["x"].width, 512), np.float32)
    work = Pass((Product(block),))
    with ExitStack() as stack:
        file = f"{stack.enter_context(tempfile.TemporaryDirectory())}/scheduler.json"
        dask(stack, "dask_scheduler", "--port=0", f"--scheduler-file={file}")
        for _ in range(count):
            dask(
                stack,
                "dask_worker",
                f"--scheduler-file={file}",
                "--nthreads=1",
                "--no-nanny",
                "--memory-limit=1GB",
            )
        client = stack.enter_context(Client(scheduler_file=file, direct_to_workers=True))
        client.wait_for_workers(count, timeout=300)
        runner = stack.enter_context(Execution(client=client).runner())
        plan = plan_passes(features, [(work, PASSES + 1)], runner.resources)
        rows = -(-features.rows // count)  # every worker, even where the planner would use fewer
        with Stream(features, replace(plan, lane_rows=rows, round_rows=rows), runner) as stream:
            stream.run(work)
            before = readings(client)
            for _ in range(PASSES):
                stream.run(work)
            after = readings(client)
        tasks, own, scheduler, workers = (
            (a - b) / PASSES for a, b in zip(after, before, strict=True)
        )
        found = {"tasks": tasks, "client": own[0], "scheduler": scheduler[0]}
        found |= {"workers": workers[:, 0].sum(), "busiest": workers[:, 1].max()}
        print(json.dumps(found | {"seconds": scheduler[2], "sum": 2 * block.nbytes}), flush=True)
