"""One dense moment pass by lofistream.  Arguments: STORE [MEMORY]"""

import json
import sys
import time

from lofistream import moments

started = time.perf_counter()
found = moments(sys.argv[1], memory=(sys.argv[2:] or [None])[0])
print(json.dumps({"call_seconds": time.perf_counter() - started, "rows": found.rows}))
