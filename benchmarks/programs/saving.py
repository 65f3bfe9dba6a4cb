"""A run, with the time that its checkpoints take.  Arguments: those of `lofistream run`"""

import json
import sys
import time
from itertools import pairwise

from lofistream.cli.main import main
from lofistream.engine import checkpoints
from lofistream.pipeline.fitting import saved

spent, moments = [], [time.monotonic()]


def timed(module, name, counts):
    save = getattr(module, name)

    def saving(*arguments):
        started = time.monotonic()
        save(*arguments)
        moments.append(time.monotonic())
        spent.append(counts * (moments[-1] - started))

    setattr(module, name, saving)


timed(checkpoints, "save_snapshot", True)
timed(saved, "save_record", False)  # the model itself
main(["run", *sys.argv[1:]], standalone_mode=False)
moments.append(time.monotonic())
gap = max(later - earlier for earlier, later in pairwise(moments))
print(json.dumps({"saving": sum(spent), "gap": gap}))
