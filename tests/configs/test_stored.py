"""Files that come with a checkpoint: strict, bounded, and refused by name when they are not what they seem."""

import json
import shutil
import tracemalloc

import pytest

from m3q.configs.manifest import MANIFEST_FILE, Manifest
from m3q.configs.measurement import LayerCosts, Measurement
from m3q.configs.patterns import pattern_finds
from m3q.configs.stored import MAX_JSON_VALUES, MAX_NESTING, StoredFormat, parse_json
from m3q.errors import InputError


def nested(levels):
    return b'{"a":' * levels + b"1" + b"}" * levels


def test_nesting_is_refused_from_one_past_the_limit():
    assert parse_json(nested(MAX_NESTING), "config.json")
    for levels in (MAX_NESTING + 1, 100_000):
        with pytest.raises(InputError, match=r"config\.json is nested deeper than the limit of 64"):
            parse_json(nested(levels), "config.json")


def test_too_many_values_are_refused_before_they_are_parsed():
    text = b'{"a": [' + b"{}," * (MAX_JSON_VALUES // 2) + b"0]}"
    tracemalloc.start()
    with pytest.raises(InputError, match="more than the limit of 4,000,000 values"):
        parse_json(text, "config.json")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6


def test_stored_file_takes_no_comment(tmp_path):
    (tmp_path / "a.json").write_text('{"format": "m3q-work", "version": 1} // mine')
    with pytest.raises(InputError, match="not valid JSON"):
        StoredFormat("m3q-work", 1).read(tmp_path / "a.json")


@pytest.mark.parametrize("pattern", ["(a{2000}){2000}", "(a|aa)+$", "(a"])
def test_pattern_that_would_exhaust_the_machine_is_refused(monkeypatch, pattern):
    monkeypatch.setattr("m3q.configs.patterns._PATTERN_SECONDS", 0.02)
    assert pattern_finds(r"layers\.\d{1,2}\.w[123]{1}", "layers.12.w1", anchored=True)
    with pytest.raises(InputError, match="does not run"):
        pattern_finds(pattern, "a" * 80 + "!", anchored=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"source": []}, "in its source"),
        ({"source": {"name": "--overwrite", "total_bytes": 1}}, "in its source"),
        ({"source": {"name": "a\nNext: rm", "total_bytes": 1}}, "in its source"),
        ({"calibration": {"samples": "<img>", "seq_len": 1, "sources": []}}, "in its calibration"),
        ({"layers": {"0": {"down_bits": 3}}}, "in its layers"),
        ({"conversion": {"made_with": 1}}, "in its conversion"),
        ({"files": "abc"}, "in its files"),
        *(({"files": [name]}, "outside its folder") for name in ("../mine", "/mine", "link/mine")),
    ],
)
def test_manifest_cannot_steer_what_is_printed_or_deleted(made, tmp_path, changes, message):
    (folder := tmp_path / "output").mkdir()
    (folder / "link").symlink_to(tmp_path)
    path = shutil.copy(made("m2", "mixed") / MANIFEST_FILE, folder / MANIFEST_FILE)
    assert Manifest.load(path).files
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=f"{MANIFEST_FILE}.* {message}"):
        Manifest.load(path)


@pytest.mark.parametrize("down", [[], [[1, 2]], [[4, 3, 2, float("nan")]], [[4, 3, 2, "1"]]])
def test_measurement_that_lacks_a_cost_is_refused(tmp_path, down):
    Measurement({}, {0: LayerCosts([9], [[4, 3, 2, 1]], down)}).save(tmp_path / "costs.json")
    with pytest.raises(InputError, match=r"costs\.json is damaged"):
        Measurement.load(tmp_path / "costs.json")
