import json
from pathlib import Path

import pytest

import lofistream
from lofistream import Execution, InputError
from lofistream.engine.sites.meeting import Meeting
from lofistream.engine.sites.node import own_devices, serve
from lofistream.engine.sites.settings import read_site
from lofistream.engine.sites.sizing import Sizing


@pytest.mark.parametrize("text", ['"90min"', '"1.5 Hours"', '"0-01:30:00"', "01:30:00", '"5400s"'])
def test_times_are_read_as_people_write_them(text, site):
    path = Path(site(time=None))
    path.write_text(f"{path.read_text()}time = {text}\n")
    assert read_site(path).time == 5400


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"time": 90}, 'time: needs a time such as "90min"'),
        ({"time": "10:00"}, "time: needs a time"),
        ({"memory": 64}, "memory: needs a size with a unit"),
        ({"cores": None}, "cores: this setting is required"),
        ({"core": 4}, "Did you mean 'cores'"),
        ({"partition": "cpu"}, "partition is called queue"),
        ({"scheduler": "slurn"}, "Did you mean 'slurm'"),
        ({"account": "a\n#SBATCH --exclusive"}, "account: needs a name"),
        ({"queue": "$(reboot)"}, "queue: needs a name"),
        ({"directives": ["--qos=a\nreboot"]}, "directives.0: needs one line"),
        ({"gpus": 1}, "gpus needs gpu_memory"),
        ({"gpus": 2, "gpu_memory": "8GB"}, "2 workers need a core each"),
        ({"warning": "10min"}, "the warning must come after the job starts"),
        ({"client_memory": "4GB"}, "client_memory is a part"),
        ({"shared_folder": "$NO_SUCH_VARIABLE/x"}, "any variable in it must be set"),
    ],
)
def test_a_bad_setting_is_named(changes, message, site):
    with pytest.raises(InputError, match=f"site.toml: .*{message}"):
        read_site(site(**changes))


def test_a_secret_is_refused_without_being_repeated(site):
    with pytest.raises(InputError, match="AWS_SECRET_ACCESS_KEY would be copied") as refusal:
        read_site(site(setup=["export AWS_SECRET_ACCESS_KEY='hunter2'"]))
    assert "hunter2" not in str(refusal.value)
    for key, line in (
        ("directives", "--export=ALL,AWS_SECRET_ACCESS_KEY=hunter2"),
        ("python", "AZURE_STORAGE_ACCOUNT_KEY=hunter2"),
        ("setup", "export https_proxy=http://me:hunter2@proxy"),
    ):
        with pytest.raises(InputError, match="would be copied") as refusal:
            read_site(site(**{key: [line]}))
        assert "hunter2" not in str(refusal.value)
    fine = [
        "export TOKENIZERS_PARALLELISM=false",
        'export AWS_SECRET_ACCESS_KEY="$(cat ~/key)"',
        "export TOKEN_FILE=/home/me/token",
    ]
    assert read_site(site(setup=fine)).setup == fine


@pytest.mark.parametrize("cores", [1, 2, 9, 28, 36, 47, 128])
def test_workers_times_threads_fill_the_node_and_never_pass_it(cores, site):
    sizing = Sizing.of(read_site(site(cores=cores)), with_client=True)
    assert 0.85 * cores <= sizing.workers * sizing.threads <= cores
    assert sizing.threads <= 8
    planned = sizing.resources()
    assert planned.memory + sizing.workers * planned.worker_memory <= 3e9


def test_a_node_that_is_granted_less_uses_less(site):
    asked = Sizing.of(read_site(site(cores=16, memory="64GB")), with_client=False)
    granted = asked.within(cores=4, memory=8 * 10**9)
    assert (granted.workers, granted.threads, granted.worker_budget) == (2, 2, 3 * 10**9)
    assert asked.within(cores=64, memory=None) == asked


def test_a_node_takes_only_its_own_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-c,GPU-d,GPU-e")
    assert own_devices(2, visible=3) == ["GPU-c", "GPU-d"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert own_devices(2, visible=8) == ["0", "1"]
    with pytest.raises(InputError, match=r"shows 1 GPU.*gpus = 2"):
        own_devices(2, visible=1)


def test_dask_cuda_takes_the_options_of_a_gpu_node(site):
    import inspect

    from distributed import Nanny

    from lofistream.engine.sites.node import worker_options

    worker = pytest.importorskip("dask_cuda", reason="needs make test-pinned").CUDAWorker
    sizing = Sizing.of(read_site(site(gpus=1, gpu_memory="8GB")), with_client=True)
    known = {*inspect.signature(worker).parameters, *inspect.signature(Nanny).parameters}
    assert set(worker_options(sizing, None, "scratch")) <= known


def test_a_site_is_planned_for_without_a_scheduler_or_a_gpu(site, cli, project):
    planned = lofistream.plan("p.toml", cluster=site(nodes=3, cores=16, memory="64GB")).resources
    assert (planned.workers, planned.threads, planned.worker_memory) == (6, 8, 24e9)
    gpus = site(nodes=2, cores=8, gpus=4, gpu_memory="40GB")
    planned = lofistream.plan("p.toml", cluster=gpus, memory="2GB").resources
    assert (planned.workers, planned.device_memory, planned.worker_memory) == (8, 32e9, 2e9)
    assert json.loads(cli("plan", "p.toml", "--cluster", site(), "--json").stdout)["steps"]
    assert not (project / "shared").exists()
    with pytest.raises(InputError, match=r"--device cuda and gpus = 0 in site\.toml disagree"):
        Execution(cluster=site(), device="cuda")


def test_a_url_as_scratch_is_not_dasks_own_folder(project, monkeypatch):
    monkeypatch.setattr("lofistream.engine.clusters.allocated_cores", lambda: 1)
    with Execution(cluster="local", scratch="s3://bucket/scratch").runner():
        assert [path.name for path in project.iterdir()] == ["p.toml"]


def test_a_node_leaves_quietly_when_its_run_has_ended(site, project, monkeypatch):
    sizing = Sizing.of(read_site(site(cores=1)), with_client=True)
    monkeypatch.setattr("os.environ", {})  # a node sets its thread limits
    monkeypatch.setattr(Meeting, "sizing", lambda _: sizing)
    serve(Meeting(project / "removed"), "n1")
