"""The top 8 eigenvalues by lofistream.  Arguments: STORE [MEMORY]"""

import json
import sys

import lofistream

found = lofistream.directions(sys.argv[1], rank=8, memory=(sys.argv[2:] or [None])[0])
print(json.dumps({"eigenvalues": found.eigenvalues.values.tolist(), **found.attrs}))
