import pickle
from dataclasses import replace
from pathlib import Path

import pytest

from m3q.configs.budget import Budget
from m3q.configs.evaluation import Evaluation
from m3q.configs.recipe import Conversion, Recipe
from m3q.configs.settings import settings_of
from m3q.errors import InputError

VALID = {Recipe: {"bits": 3}, Evaluation: {"tasks": "kl,needle"}, Conversion: {"target": "nvfp4"}}


@pytest.mark.parametrize(
    ("kind", "name", "value", "message"),
    [
        (Recipe, "seq_len", 1, "--seq-len is 1. Give 2 or more."),
        (Recipe, "size", 0, "--size is 0. Give 1 or more."),
        (Recipe, "seed", 2**32, "--seed is 4294967296. Give a whole number from 0 to 4294967295."),
        (Recipe, "concurrency", 0, "--concurrency is 0. Give 1 or more, up to 65,536."),
        (Recipe, "utilization", 95, "--utilization is 95. Give a share of the GPUs' memory, such as 0.95."),
        (Recipe, "group_size", 100, "--group-size is 100. Use 32, 64 or 128."),
        (Recipe, "dense_bits", 7, "--dense-bits is 7. Use 2, 3, 4, 5, 6, 8, 16 or auto."),
        (Recipe, "mix", "both", "--mix is 'both'. Use one of expert, layer."),
        (Recipe, "bits", float("nan"), "--bits is nan. Input should be a finite number."),
        (Recipe, "max_disk", "lots", "--max-disk is 'lots'. Give a size with its unit"),
        (Conversion, "samples", 0, "--samples is 0. Give 1 or more."),
        (Evaluation, "context", "8k,64", "--context is 64. Give 128 or more."),
        (Evaluation, "max_kl", -1, "--max-kl is -1. Give 0"),
        (Evaluation, "timeout", float("inf"), "--timeout is inf. Input should be a finite number."),
        (Evaluation, "vllm_args", "'open", "--vllm-args cannot be split"),
    ],
)
def test_bad_value_is_refused_by_flag_however_the_settings_are_made(kind, name, value, message):
    for make in (
        lambda **given: settings_of(kind, VALID[kind] | given),
        lambda **given: replace(kind(**VALID[kind]), **given),
    ):
        with pytest.raises(InputError) as refusal:
            make(**{name: value})
        assert str(refusal.value).startswith(message)


def test_settings_read_what_users_give_and_survive_copying():
    odd = "caf\udce9"  # a file name that is not UTF-8
    given = {"size": 1.7e11, "calib": Path(odd), "devices": [0, "2-3"], "lora": f"~/{odd}", "group_size": 64.0}
    recipe = settings_of(Recipe, given | {"gpus": "2xH100", "context": "4k", "seed": None})
    assert (recipe.size, recipe.context, recipe.seed, repr(recipe.group_size)) == (170 * 10**9, 4096, 0, "64")
    assert (recipe.calib, recipe.lora, recipe.devices) == ((odd,), Path.home() / odd, ("cuda:0", "cuda:2", "cuda:3"))
    assert recipe == replace(recipe) == pickle.loads(pickle.dumps(recipe))
    evaluation = Evaluation(tasks=["kl, needle", "kl"], reference=Path("a"), vllm_args=["--port", 1])
    assert (evaluation.tasks, evaluation.reference, evaluation.vllm_args) == (("kl", "needle"), "a", ("--port", "1"))


def test_max_disk_is_only_for_kl():
    assert Evaluation(tasks="kl", max_disk="1GB").max_disk == 10**9
    with pytest.raises(InputError, match="--max-disk is for kl"):
        Evaluation(tasks="needle", max_disk="1GB")


def test_unknown_setting_is_named_before_a_missing_budget():
    with pytest.raises(InputError, match=r"no setting 'bit'.* bits, cache"):
        Budget(bit=3)
