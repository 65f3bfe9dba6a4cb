"""The spectral filter on Hermite features, by lofistream.  Arguments: STORE RANK TRUTH.npy"""

import json
import sys

import numpy as np

import lofistream

rank = int(sys.argv[2])
found = lofistream.directions(sys.argv[1], rank, lift="hermite", weights="tanh", center=True)
overlap = np.linalg.norm(found.vectors.values.T @ np.load(sys.argv[3])) ** 2 / rank
print(json.dumps({"overlap": float(overlap), "passes": found.passes}))
