"""Input, run folder and features on a real S3 server."""

import logging
import shutil

import numpy as np
import pytest
from s3_server import KEY, SECRET, serving
from samples import python

import lofistream
from lofistream import InputError
from lofistream.data.lease import Lease
from lofistream.data.places import place
from lofistream.errors import StoreError
from lofistream.pipeline.folders.status import status
from lofistream.pipeline.folders.verification import verify

s3fs = pytest.importorskip("s3fs")
pytestmark = [
    pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's weed; see .ci/run"),
    pytest.mark.xdist_group("s3"),
]
RECIPE = {"generator": "planted", "dimension": 40, "rows": 3000, "strengths": [1.0]}
DATA, X = "s3://bucket/train.zarr", np.random.default_rng(0).standard_normal((20, 40))


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("s3")) as gate, pytest.MonkeyPatch.context() as patch:
        variables = {"ENDPOINT_URL": gate.url, "ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET}
        for name, value in {
            **variables,
            "EC2_METADATA_DISABLED": "true",
            "MAX_ATTEMPTS": "1",
        }.items():
            patch.setenv(f"AWS_{name}", value)
        s3fs.S3FileSystem().mkdir("bucket")
        lofistream.generate(RECIPE, DATA)
        yield gate
        s3fs.S3FileSystem.clear_instance_cache()


def job(train=DATA, **more):
    return lofistream.Pipeline(data={"train": train}, layers=[{"rank": 2, "width": 50}], **more)


def test_a_whole_run_on_workers_with_everything_in_the_store(gate, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    out = "s3://bucket/runs/a b"
    lofistream.run(job(keep_features=True), out, cluster="local")
    lofistream.generate(RECIPE, tmp_path / "train.zarr")
    local = lofistream.run(job(str(tmp_path / "train.zarr")), tmp_path / "out")
    model = lofistream.load(out)
    np.testing.assert_allclose(model.predict(X), local.predict(X), atol=1e-3)
    assert status(out)["state"] == "finished"
    assert not verify(out).faults
    written = s3fs.S3FileSystem().cat("bucket/runs/a b", recursive=True)
    assert any("/features/layer0" in name for name in written)
    assert not any(SECRET.encode() in content for content in written.values())
    assert SECRET not in caplog.text
    chunk = next(name for name in written if name.endswith("projected.zarr/x/c/0/0"))
    s3fs.S3FileSystem().pipe(chunk, written[chunk][:-1])
    assert "damaged chunk" in verify(out).faults[0]
    mended = lofistream.run(job(readout={"penalty": model.readout.penalty}), out)
    assert "is damaged; making it again" in caplog.text
    np.testing.assert_allclose(mended.predict(X), local.predict(X), atol=1e-3)
    left = s3fs.S3FileSystem().find("bucket/runs/a b")
    assert {name.split("/")[3] for name in left} == {"model", "result.json", "run.json"}


def test_an_outage_in_a_pass_is_waited_out_or_keeps_the_finished_work(
    gate, tmp_path, rounds, monkeypatch, caplog
):
    unbroken = lofistream.run(job(), tmp_path / "unbroken")
    needed, rounds.count, rounds.rows = rounds.rows, 0, 0
    monkeypatch.setattr("lofistream.engine.lanes.OUTAGE_SECONDS", (0.125,))
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    gate.refusal = (
        b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
    )
    rounds.after = lambda: setattr(gate, "is_open", rounds.count not in (1, 2))

    class Reopen(logging.Handler):
        def emit(self, record):
            if rounds.count == 1 and "trying again" in record.getMessage():
                gate.is_open, gate.refusal = True, b""  # the next outage drops connections

    monkeypatch.setattr(logging.getLogger("lofistream"), "handlers", [Reopen()])
    try:
        with pytest.raises(StoreError, match="finished work is kept") as raised:
            lofistream.run(job(), tmp_path / "out")
    finally:
        gate.is_open = True
    assert (rounds.count, SECRET in str(raised.value)) == (2, False)
    resumed = lofistream.run(job(), tmp_path / "out")
    assert rounds.rows == needed
    np.testing.assert_array_equal(resumed.predict(X), unbroken.predict(X))


def test_a_write_to_the_store_resumes(gate, rounds):
    def interrupt():
        if rounds.count == 2:
            with pytest.raises(InputError, match="Another run"):
                lofistream.generate(recipe, store, seed=1)
            raise KeyboardInterrupt

    rounds.after, recipe = interrupt, {**RECIPE, "dimension": 100}
    with pytest.raises(KeyboardInterrupt):
        lofistream.generate(recipe, store := "s3://bucket/wide.zarr")
    with pytest.raises(InputError, match="never finished"):
        lofistream.moments(store)
    lost = rounds.rows // 2
    lofistream.generate(recipe, store)
    assert rounds.rows == RECIPE["rows"] + lost
    assert not verify(store).faults


def test_two_runs_cannot_write_one_prefix(gate, monkeypatch):
    monkeypatch.setattr("lofistream.data.lease.RENEW_SECONDS", 0.1)
    with Lease(place("s3://bucket/held"), dict).held(print, print):
        with pytest.raises(InputError, match="Another run"):
            lofistream.run(job(), "s3://bucket/held")
        # As if it had looked just before the first one wrote.
        monkeypatch.setattr("lofistream.data.lease._latest", lambda _: (0, b""))
        with pytest.raises(InputError, match="Another run"):
            lofistream.run(job(), "s3://bucket/held")


def test_mistakes_get_one_line_that_holds_no_secret(gate, monkeypatch, tmp_path):
    with pytest.raises(InputError, match=r"s3://no-bucket/? does not exist"):
        lofistream.run(job(), "s3://no-bucket/out")
    for store, message in (("s3://bucket/train*", "without"), ("s3://bucket", "inside the bucket")):
        with pytest.raises(InputError, match=message):
            lofistream.generate(RECIPE, store)
    with pytest.raises(InputError, match="holds a password") as raised:
        lofistream.run(job(f"s3://{KEY}:{SECRET}@bucket/train.zarr"), tmp_path)
    assert SECRET not in str(raised.value)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    refused = python("-m", "lofistream", "verify", DATA)
    assert (refused.returncode, len(refused.stderr.splitlines())) == (2, 1), refused.stderr
    assert "wrong-secret" not in refused.stderr
