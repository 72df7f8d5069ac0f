"""Real processes over gloo, on loopback."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from m3q.checkpoint.source import Source
from m3q.distributed.group import ProcessGroup
from m3q.errors import InputError
from m3q.quantize.job import Job
from tests import runs

STANDARD = ("--effort", "standard", "--dense-bits", 4, "--fresh")
# Each rank notes the experts that it reads, and the drift cancelled. STOP_RANK gets STOP_SIGNAL at the last layer.
SPY = """
import os, signal, time
from m3q.quantize import engine
from m3q.quantize.drift import Drift
from m3q.models.layer import Layer

def tune_layer(task, *rest, tune=engine.tune_layer):
    if task.layer.index == 2 and os.environ.get("STOP_RANK") == str(task.layer.ranks.rank):
        os.kill(os.getpid(), getattr(signal, os.environ["STOP_SIGNAL"]))
    return tune(task, *rest)

def expert(layer, number, read=Layer.expert):
    with open(os.environ["READS"], "a") as log:
        print(layer.ranks.rank, layer.index, number, file=log)
    return read(layer, number)

def absorb(drift, *given, absorb=Drift.absorb):
    before, result = drift._missing.clone(), absorb(drift, *given)
    with open(os.environ["READS"] + "-drift", "a") as log:
        print(drift._ranks.rank, (drift._missing - before).abs().sum().item(), file=log)
    return result

if os.environ.get("RANK") == "0":  # under torchrun, a leader that is slower to start than the others' patience
    time.sleep(8)
engine.tune_layer, Layer.expert, Drift.absorb = tune_layer, expert, absorb
"""


@pytest.fixture
def launch(trained, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SPY)
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    started = []

    def run(*flags, through=(sys.executable,), **environment):
        words = runs.arguments(trained("m3"), tmp_path / "out", *STANDARD, "--json", *flags)
        environment = os.environ | {"PYTHONPATH": path, "READS": str(tmp_path / "reads")} | environment
        with (tmp_path / "stdout").open("w+") as out, (tmp_path / "stderr").open("w+") as err:
            command = [*through, "-m", "m3q", *words]
            started.append(subprocess.Popen(command, env=environment, stdout=out, stderr=err, process_group=0))
            status = started[-1].wait(300)
        return runs.Run(status, *((tmp_path / name).read_text() for name in ("stdout", "stderr")), tmp_path / "out")

    yield run
    for process in started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def alone(trained, tmp_path_factory):
    return runs.quantize(trained("m3"), tmp_path_factory.mktemp("alone") / "out", *STANDARD)


def on_cpus(count):
    return "--device", "auto", "--devices", ",".join(["cpu"] * count)


def assert_as_good_as(expected, run, source):
    costs = [
        torch.tensor(
            [layer["gate_up"] + layer["down"] for layer in each.json("m3q-measurement.json")["layers"].values()]
        )
        for each in (run, expected)
    ]
    torch.testing.assert_close(*costs, rtol=0.02, atol=0)
    for layer in "12":
        found, wanted = (each.manifest["layers"][layer] for each in (run, expected))
        assert found["tokens"] == pytest.approx(wanted["tokens"], abs=12)
        assert found["weight_error"] == pytest.approx(wanted["weight_error"], rel=0.25)
        # On so few tokens, another --seed moves this by a factor of two. benchmarks/ranks.py compares real KL.
        assert sum(found["output_error"]) < 1.5 * sum(wanted["output_error"])
    runs.verify(run.folder, "--source", source)


def test_experts_and_rows_are_each_dealt_once_and_evenly():
    generator = random.Random(0)
    for _ in range(200):
        size, loads = generator.randint(1, 9), [generator.randrange(1000) for _ in range(generator.randint(1, 40))]
        teams = [ProcessGroup(rank, size, has_fixed_shares=len(loads) % 5 == 0) for rank in range(size)]
        hands, rows = (
            [ranks.deal(loads) for ranks in teams],
            [range(len(loads))[ranks.rows(len(loads))] for ranks in teams],
        )
        for shares in (hands, rows):
            assert sorted(item for share in shares for item in share) == list(range(len(loads)))
            assert max(map(len, shares)) - min(map(len, shares)) <= 1
        totals = [sum(loads[item] for item in hand) for hand in hands]
        assert rows[0] and (teams[0].has_fixed_shares or max(totals) - min(totals) <= max(loads))


def test_four_ranks_read_only_their_own_experts_and_match_one_worker(trained, launch, alone, tmp_path):
    run = launch(*on_cpus(4))
    assert run.status == 0, run.stderr
    assert_as_good_as(alone, run, trained("m3"))
    runs_of_one = 2 * 8 * 4  # layers × experts × passes: forward, backward, the source's stream, and tuning
    ranks = [line.split()[0] for line in (tmp_path / "reads").read_text().splitlines()]
    assert all(runs_of_one / 4 - 4 <= ranks.count(rank) <= runs_of_one / 4 for rank in "0123")
    rounds = [line.split() for line in (tmp_path / "reads-drift").read_text().splitlines()]
    (first_round,) = {next(amount for who, amount in rounds if who == rank) for rank in "0123"}
    assert float(first_round) > 0


def test_killed_rank_ends_the_job_and_torchrun_goes_on_with_another_number(trained, launch, alone):
    run = launch(*on_cpus(2), STOP_RANK="1", STOP_SIGNAL="SIGKILL")
    assert run.status == 1 and not (run.folder / "config.json").exists()
    assert "Rank 1 was ended by SIGKILL" in json.loads(run.stdout)["error"] and "run the same command" in run.stderr
    assert "Traceback" not in run.stderr

    # torchrun's own store listens on every address, so it gets a network of its own.
    private = "unshare", "-rn", sys.executable, "-m", "tests.distributed.on_loopback"
    if subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("needs `unshare` and leave to make a network namespace")
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", "--master-addr=127.0.0.1"
    run = launch(through=(*private, *torchrun), GLOO_SOCKET_IFNAME="lo", M3Q_RANK_TIMEOUT="6")
    assert run.status == 0, run.stderr
    assert "2 of 3 layers were already finished" in run.stderr and "Measuring" not in run.stderr
    assert json.loads(run.stdout)["expert_bits"] <= 3.2
    assert_as_good_as(alone, run, trained("m3"))


def test_frozen_rank_ends_the_job_and_one_worker_goes_on(trained, launch, alone):
    run = launch(*on_cpus(2), STOP_RANK="1", STOP_SIGNAL="SIGSTOP", M3Q_RANK_TIMEOUT="6")
    assert run.status == 1 and "Rank 1 has been silent for 6 s" in run.stderr
    assert_as_good_as(alone, runs.quantize(trained("m3"), run.folder, *STANDARD), trained("m3"))


def test_fault_that_only_another_rank_meets_is_reported_by_name(editable, tmp_path):
    name = "model.layers.1.block_sparse_moe.experts.1.w2.weight"
    source = editable("m2", lambda tensors: tensors[name][0].fill_(torch.nan))
    before = psutil.Process().children()
    run = runs.quantize(source, tmp_path / "out", *on_cpus(2), "--effort", "rtn", calibrated=False, status=2)
    assert f"Rank 1 stopped. {name} holds NaN" in run.stderr
    assert {*psutil.Process().children()} <= {*before}


def test_machines_whose_sources_differ_in_one_weight_are_refused(trained, editable):
    name = "model.layers.1.block_sparse_moe.experts.1.w2.weight"
    ours, theirs = (
        Source.locate(str(each)) for each in (trained("m2"), editable("m2", lambda t: t[name][9, 9].neg_()))
    )

    def check(other):
        gathered = [ours.file_checksums(), other.file_checksums()]
        ranks = SimpleNamespace(world_size=2, local_world_size=1, all_gather_object=lambda _: gathered)
        Job.require_one_source(SimpleNamespace(source=ours), ranks)

    check(ours)
    with pytest.raises(InputError, match=r"Rank 1's model.*safetensors"):
        check(theirs)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--devices", "first"), "such as 0,1"),
        (("--devices", "98,99"), "cuda:98"),
        (("--devices", "cpu,0"), "one kind"),
        (("--devices", "cpu,cpu", "--engine", "auto-round"), "one device"),
        (("--devices", "cpu,cpu", "--device", "cpu"), "Drop one"),
    ],
)
def test_bad_devices_are_refused(trained, tmp_path, flags, words):
    assert words in runs.quantize(trained("m2"), tmp_path / "out", "--device", "auto", *flags, status=2).stderr


@pytest.mark.gpu
def test_two_ranks_on_one_gpu_match_one(trained, launch, tmp_path):
    expected = runs.quantize(trained("m3"), tmp_path / "alone", *STANDARD, "--device", "cuda")
    run = launch("--device", "auto", "--devices", "0,0")
    assert run.status == 0, run.stderr
    errors = [sum(each.manifest["layers"]["2"]["output_error"]) for each in (run, expected)]
    assert errors[0] < 1.5 * errors[1]
    runs.verify(run.folder, "--source", trained("m3"))
