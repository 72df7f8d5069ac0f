"""Every writing command, stopped at random points: by SIGKILL, by Ctrl-C, by a full disk, or by a second run.

Each run is a fork of this process, so that the signals and the failing writes are real, and the imports are paid once.
"""

import json
import multiprocessing
import os
import random
import resource
import signal
import sys
from itertools import count

import pytest
import torch

from tests import runs

POINTS = {"kill": 4, "interrupt": 1, "full disk": 2}
MORE = int(os.environ.get("M3Q_INTERRUPTIONS", 1))  # a multiple of those, for a long search
FILE_EVENTS = {"open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link"}
MARKERS = {"quantize": "config.json", "vllm-native": "config.json", "nvfp4": "config.json", "eval": "m3q-report.json"}
MARKERS["plan"] = "plan.json"


@pytest.fixture
def words_for(trained, made, tmp_path):
    common = "--device", "cpu", "--calib", runs.windows_file(tmp_path), "--samples", 2

    def words(command, out):
        return {
            "quantize": ("quantize", trained("m2"), "--bits", 3.2, *common, "-o", out),
            "vllm-native": ("convert", made("m2", "mixed"), "--target", command, "-o", out),
            "nvfp4": ("convert", trained("m2"), "--target", command, *common, "--effort", "rtn", "-o", out),
            "eval": ("eval", made("m2", "mixed"), "--tasks", "kl", "--limit", 1, "--seq-len", 16, "-o", out),
            "plan": ("plan", trained("m2"), "--bits", 3.2, "-o", out / "plan.json"),
        }[command]

    return words


def start(words, root, fault=None, at=None):
    """Returns a function that waits for the status, the messages, and the number of file operations under `root`."""
    inbox, outbox = multiprocessing.Pipe(duplex=False)

    def run():
        events = count()

        def watch(event, arguments):
            if event in FILE_EVENTS and any(str(root) in str(each) for each in arguments[:2]) and next(events) == at:
                if fault == "full disk":
                    resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))
                else:
                    signal.raise_signal(signal.SIGKILL if fault == "kill" else signal.SIGINT)

        torch.set_num_threads(1)  # a fork remakes torch's thread pool at its first use, and two threads would race
        os.environ["M3Q_CACHE"] = str(root / "cache")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(watch)
        result = runs.CliRunner().invoke(runs.app, list(map(str, words)))
        outbox.send((result.exit_code, result.stderr, next(events)))

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()

    def wait():
        process.join(120)
        process.kill()
        return inbox.recv() if process.exitcode == 0 else (process.exitcode, "", None)

    return wait


def result_in(folder, command):
    files = {name: content for name, content in runs.contents(folder).items() if not name.startswith(".m3q-work")}
    if command == "eval":  # the rest of a report says when it was made
        return json.loads(files["m3q-report.json"])["results"], files["m3q-report.html"].rstrip().endswith(b"</html>")
    return files


@pytest.mark.parametrize("command", MARKERS)
def test_stopped_anywhere_it_is_whole_or_unfinished_and_goes_on(
    words_for, trained, made, tmp_path, command, monkeypatch
):
    runs.command(*words_for(command, tmp_path / "warm"))
    expected = result_in(tmp_path / "warm", command)
    sources = [runs.contents(folder) for folder in (trained("m2"), made("m2", "mixed"))]
    _, _, events = start(words_for(command, tmp_path / "counted/out"), tmp_path / "counted")()

    generator, stopped = random.Random(command), 0
    for number, fault in enumerate(fault for fault, points in POINTS.items() for _ in range(points * MORE)):
        root, at = tmp_path / f"run-{number}", generator.randrange(events)
        status, said, _ = start(words_for(command, root / "out"), root, fault, at)()
        wanted = {"kill": (-9, ""), "interrupt": (130, "run the same command"), "full disk": (1, "disk is full")}[fault]
        wanted = (2, "Set M3Q_CACHE") if fault == "full disk" and status == 2 else wanted  # before any work
        assert status == 0 or (status == wanted[0] and wanted[1] in said), (fault, at, said)
        stopped += status != 0
        if (root / "out" / MARKERS[command]).exists():
            assert result_in(root / "out", command) == expected, (fault, at)
        monkeypatch.setenv("M3Q_CACHE", str(root / "cache"))
        runs.command(*words_for(command, root / "out"))
        assert result_in(root / "out", command) == expected, (fault, at)
    assert stopped >= POINTS["kill"] * MORE
    assert sources == [runs.contents(folder) for folder in (trained("m2"), made("m2", "mixed"))]


@pytest.mark.parametrize("command", ["quantize", "vllm-native", "nvfp4"])
def test_files_that_a_kill_left_half_written_never_reach_the_result(words_for, tmp_path, command, monkeypatch):
    runs.command(*words_for(command, tmp_path / "unbroken"))
    expected = result_in(tmp_path / "unbroken", command)
    with monkeypatch.context() as patch:
        runs.FailingRenames(patch, at="m3q-manifest.json")
        runs.command(*words_for(command, tmp_path / "out"), status=1)
    for name in expected:
        (tmp_path / "out/.m3q-work/staged" / f"{name}.partial").write_text("half")
    runs.command(*words_for(command, tmp_path / "out"))
    assert runs.contents(tmp_path / "out") == expected


@pytest.mark.parametrize("command", MARKERS)
def test_of_three_runs_on_one_folder_each_finishes_or_is_refused(words_for, tmp_path, command):
    runs.command(*words_for(command, tmp_path / "alone"))
    waits = [start(words_for(command, tmp_path / "out"), tmp_path) for _ in range(3)]
    ends = [wait()[:2] for wait in waits]
    assert all(status == 0 or (status == 2 and "Another m3q run" in said) for status, said in ends), ends
    assert result_in(tmp_path / "out", command) == result_in(tmp_path / "alone", command)


def test_sigterm_says_how_to_go_on(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("m3q.quantize.engine.tune_layer", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert "run the same command" in runs.quantize(trained("m2"), tmp_path / "out", "--samples", 2, status=143).stderr
