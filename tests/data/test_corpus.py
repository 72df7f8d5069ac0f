import re
from itertools import islice

import pytest

from m3q.data import corpus
from m3q.data.corpus import generated, shipped
from m3q.errors import InputError


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def test_first_sixteen_windows_hold_every_written_kind_and_nothing_generated(load, tokenizer, monkeypatch):
    monkeypatch.setattr(generated, "distinct", lambda make, seed: ["GENERATED"] * 1000)
    result = load(samples=16, seq_len=512)
    text = tokenizer.decode(result.windows.ravel())
    for part in (
        "river delta",
        "[assistant]",
        "<think>",
        "240 * 3/4",
        "长江",
        "日本",
        "fetch(",
        '"status"',
        "def ",
    ):
        assert part in text
    assert "GENERATED" not in text
    assert result.sources == ("built-in corpus",)
    assert result.counts["plain"] == 0


def test_corpus_fills_the_largest_default_without_repeating(load):
    # At a token a byte, this is what 128 windows of 2048 need from a real tokenizer.
    windows = load("builtin", samples=128, seq_len=4 * 2048).windows
    assert windows.shape == (128, 8192)
    stretches = windows.reshape(-1, 256)
    assert len({stretch.tobytes() for stretch in stretches}) == len(stretches)


def test_corpus_stands_in_only_for_a_request_that_it_can_fill(load):
    with pytest.raises(InputError, match=r"out of reach \(HF_HUB_OFFLINE is set\).* 128 × 2048 .* --calib builtin"):
        load(samples=128, seq_len=2048)
    assert load("builtin").digest == load().digest


def test_corpus_named_beside_a_file_gives_half_the_windows(load, jsonl):
    windows = load("builtin", jsonl([{"input_ids": [7] * 99}] * 99), samples=40).windows
    assert 19 <= (windows == 7).all(axis=1).sum() <= 21


def test_corpus_depends_on_the_seed_alone(load):
    first, again, other = (load(samples=16, seed=seed).digest for seed in (0, 0, 1))
    assert first == again != other


def test_modules_kept_for_evaluation_are_absent():
    source = "".join(shipped.library_source(0, 1000))
    assert "class TarFile" in source
    for definition in ("class ArgumentParser", "def heappush", "class TextWrapper", "class Fraction"):
        assert definition not in source


def test_worked_arithmetic_is_right():
    problems = [*corpus.written("maths"), *islice(generated.distinct(generated.maths_problem, 0), 500)]
    sums = re.findall(r"(?<=[a-z] )(\d+) ([-+*/×÷]) (\d+) = \$?(\d+)(?=[.,]? [a-zA-Z]|\.\\n)", repr(problems))
    assert len(sums) > 300
    for left, sign, right, result in sums:
        a, b = int(left), int(right)
        assert {"+": a + b, "-": a - b, "*": a * b, "×": a * b, "/": a / b, "÷": a / b}[sign] == int(result)


def test_generator_ends_rather_than_repeats():
    assert sorted(generated.distinct(lambda rng: rng.randrange(3), 0)) == [0, 1, 2]
