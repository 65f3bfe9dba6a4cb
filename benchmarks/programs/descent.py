"""A pipeline's baselines, or its twin's alignment: the task, and the rest as JSON."""

import json
import sys
import tempfile
import warnings

import lofistream

task, options = sys.argv[1], json.loads(sys.argv[2])
pipeline = lofistream.Pipeline(**options.pop("pipeline"))
warnings.simplefilter("ignore", lofistream.LofiWarning)
if task == "baselines":
    found = lofistream.baselines(pipeline, **options)
else:
    with tempfile.TemporaryDirectory() as out:
        lofistream.run(pipeline, out)
        found = lofistream.diagnostics.alignment(out, task, **options)
print(json.dumps({name: array.values.tolist() for name, array in found.variables.items()}))
