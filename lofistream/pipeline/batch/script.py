"""The batch script."""

from lofistream.engine.sites.meeting import ENDED, SIZING
from lofistream.engine.sites.schedulers import SCHEDULERS
from lofistream.engine.sites.shell import node_command, prepare_function, quote, shebang, words
from lofistream.pipeline.batch.request import Request

SCRIPT = "job.sh"
REQUEUES = "requeues"  # the start of the names of files with a line for each time

_NODES = """\
# The nodes learn the scheduler's address and the run's key through a private folder.
meeting=$(mktemp -d {template})
trap 'rm -rf "$meeting"' EXIT
cp "$batch/{sizing}" "$meeting"
{{
  {launcher} \\
    {node} "$meeting" || true
  [[ ! -d $meeting ]] || touch "$meeting/{ended}"
}} </dev/null &
nodes=$!
"""
_LEAVE = """\
for _ in {1..25}; do if kill -0 "$nodes" 2>/dev/null; then sleep 0.2; fi; done  # they leave too
rm -rf "$meeting"  # now, since a requeue ends this script
"""
_WATCH = """\
run=$!
running() {{ kill -0 "$run" 2>/dev/null; }}

# When time is nearly up, the run saves and stops. If it is too slow, its last checkpoint serves.
while running && ((!warned && SECONDS < {limit})); do sleep 0.2; done
if running; then
  warned=1 deadline=$((SECONDS + {grace}))
  kill -USR1 "$run" || true
  while running && ((SECONDS < deadline)); do sleep 0.2; done
  if running; then
    echo "The run did not stop within {grace} s, and is killed. A longer warning would lose less."
    kill -KILL "$run" || true
  fi
fi
status=0
wait "$run" || status=$?
"""
_REQUEUE = """\
# Status 2 is bad input, which more time does not cure.
if ((warned && status != 0 && status != 2)); then
  echo >>"{counter}"
  count=$(wc -l <"{counter}")
  if ((count <= {most})); then
    echo "Out of time. Queuing the job again ($count of at most {most})."
    {requeue}
  else
    echo "Out of time, and the site's requeues = {most} are used up. Submit again to go on."
  fi
fi
"""
_NO_REQUEUE = """\
if ((warned && status != 0)); then echo "Out of time. Submit again to go on."; fi
"""


def batch_script(request: Request) -> str:
    site, scheduler = request.site, SCHEDULERS[request.site.scheduler]
    task = f"${{{scheduler.task_variable}}}" if request.tasks else ""
    requeue = scheduler.requeue(array=bool(task))
    nodes = _NODES.format(
        template=quote(f"{site.shared_folder}/nodes-XXXXXXXX"),
        sizing=SIZING,
        launcher=scheduler.launcher if site.nodes > 1 else "command",
        node=node_command(site),
        ended=ENDED,
    )
    parts = [
        "\n".join([shebang(site), *scheduler.header(site, request.name, request.tasks), ""]),
        "set -e\nwarned=0\ntrap 'warned=1' USR1\n"
        f"batch={quote(request.batch_folder)}\n"
        f'exec >>"$batch/{log_name(task)}" 2>&1\n'
        f'echo "== Job ${scheduler.id_variable} starts on $HOSTNAME at $(date)"\n',
        f"{prepare_function(site)}\nprepare\n",
        nodes * request.has_site_workers,
        f"{_command(request, task)} </dev/null &\n"
        + _WATCH.format(
            limit=site.time - site.warning_seconds, grace=max(site.warning_seconds * 3 // 4, 1)
        )
        + _LEAVE * request.has_site_workers,
        _REQUEUE.format(counter=f"$batch/{REQUEUES}{task}", most=site.requeues, requeue=requeue)
        if requeue
        else _NO_REQUEUE,
        'exit "$status"\n',
    ]
    return "\n".join(filter(None, parts))


def log_name(task: str) -> str:
    return f"task-{task}.log" if task else "job.log"


def _command(request: Request, task: str) -> str:
    """What the user would type, with one option to a line."""
    start = [*request.site.interpreter, "-m", "lofistream", "sweep" if request.sweep else "run"]
    options = [("out", request.out), *(("set", text) for text in request.assignments)]
    options += [(key.replace("_", "-"), value) for key, value in request.options().items()]
    lines = [
        words([*start, request.pipeline]),
        *(f"--{name} {quote(value)}" for name, value in options),
        *['--cluster "$meeting"'] * request.has_site_workers,
        *[f'--part "{task}/{request.tasks}"'] * bool(task),
    ]
    return " \\\n  ".join(lines)
