"""One call of lofistream, and the work that it did.  Arguments: CALL STORE KEYWORDS_AS_JSON"""

import json
import sys
import tempfile

import lofistream


def run(store, **keywords):
    with tempfile.TemporaryDirectory() as out:
        return lofistream.run(out=out, set={"data.train": store}, **keywords).result


def fit(store, **keywords):
    import zarr

    group = zarr.open_group(store, mode="r")
    x, y = group["x"][:], group["y"][:]
    if y.dtype.kind == "f":
        return lofistream.LoFiRegressor(**keywords).fit(x, y).model_.result
    return lofistream.LoFiClassifier(readout="ridge", **keywords).fit(x, y).model_.result


def moments(store, **keywords):
    return lofistream.moments(store, **keywords).attrs


def directions(store, **keywords):
    return lofistream.directions(store, **keywords).attrs


if __name__ == "__main__":
    facts = globals()[sys.argv[1]](sys.argv[2], **json.loads(sys.argv[3]))
    print(json.dumps({"work": facts["work"]}))
