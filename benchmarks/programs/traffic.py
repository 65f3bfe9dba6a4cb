"""What one round costs a cluster: tasks, bytes and processor time.  Arguments: STORE WORKERS"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace

from distributed import Client

from lofistream.engine.execution import Execution
from lofistream.engine.inputs import open_data
from lofistream.engine.passes import Features, Pass
from lofistream.engine.planner import plan_passes
from lofistream.engine.stream import Stream
from lofistream.features.weights import Weigh
from lofistream.sums.moments import Quadratic

PASSES = 3


def meter():
    """This process's bytes received and processor time so far."""
    from distributed.comm import tcp

    if not hasattr(tcp, "received"):
        decode, tcp.received = tcp.from_frames, 0

        def counting(frames, *arguments, **options):
            tcp.received += sum(memoryview(frame).nbytes for frame in frames)
            return decode(frames, *arguments, **options)

        tcp.from_frames = counting
    return tcp.received, time.process_time()


def readings(client):
    workers = client.run(meter).values()
    tasks = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
    (scheduler, scheduler_time), (own, own_time) = client.run_on_scheduler(meter), meter()
    return {
        "tasks": tasks,
        "client": own,
        "scheduler": scheduler,
        "workers": sum(received for received, _ in workers),
        "client_seconds": own_time,
        "scheduler_seconds": scheduler_time,
    }


def dask(stack, program, *options):
    command = [sys.executable, "-m", f"distributed.cli.{program}", "--host=127.0.0.1", *options]
    quiet = ["--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    process = stack.enter_context(subprocess.Popen(command + quiet, stderr=subprocess.DEVNULL))
    stack.callback(process.kill)


if __name__ == "__main__":
    features, count = Features(open_data(sys.argv[1]), (Weigh(),)), int(sys.argv[2])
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
        plan = plan_passes(features, [(work := Pass((Quadratic(),)), PASSES + 1)], runner.resources)
        rows = -(-features.rows // count)  # every worker, even where the planner would use fewer
        with Stream(features, replace(plan, lane_rows=rows, round_rows=rows), runner) as stream:
            stream.run(work)
            before = readings(client)
            for _ in range(PASSES):
                stream.run(work)
            after = readings(client)
        print(json.dumps({key: (after[key] - before[key]) / PASSES for key in after}), flush=True)
