import json
import shutil

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer

from m3q.checkpoint.source import Source
from m3q.errors import InputError
from m3q.models.tokenizer import adapter_overrides, load_tokenizer, tokenizer_overrides
from tests import tiny

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def source(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    tiny.tokenizer().save_pretrained(base)
    (base / "config.json").write_text(json.dumps({"text_config": {"vocab_size": 260}}))
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": 257, "top_k": 40}))
    (base / "special_tokens_map.json").write_text(json.dumps({"eos_token": "</s>"}))
    (base / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHAT_TEMPLATE}))
    adapter.mkdir()
    return Source(str(base), base, adapter=adapter)


def output(source, overrides):
    folder = shutil.copytree(source.folder, source.folder.with_name("output"))
    for name, content in overrides.items():
        (folder / name).unlink() if content is None else (folder / name).write_bytes(content)
    return folder


def save_tuned(source, *added):
    tuned = tiny.tokenizer()
    tuned.add_special_tokens({"eos_token": "<|end|>"})
    tuned.add_tokens(["<|turn|>", *added], special_tokens=True)
    tuned.chat_template = "{% for m in messages %}<|turn|>{{ m.content }}<|end|>{% endfor %}"
    tuned.save_pretrained(source.adapter)
    return tuned


def test_adapters_tokenizer_template_and_eos_are_used_and_reach_the_output(source):
    expected = save_tuned(source).apply_chat_template(CHAT)["input_ids"]
    folder = output(source, adapter_overrides(source))
    for tokenizer in load_tokenizer(source), AutoTokenizer.from_pretrained(folder):
        assert tokenizer.apply_chat_template(CHAT)["input_ids"] == expected and len(expected) == 4
        assert tokenizer.eos_token_id == 258
    assert json.loads((folder / "generation_config.json").read_text()) == {"eos_token_id": [258, 257], "top_k": 40}
    assert not (folder / "chat_template.json").exists()


def test_base_fills_in_what_the_adapter_lacks(source):
    assert adapter_overrides(source) == {}
    tiny.tokenizer().save_pretrained(source.adapter)
    assert adapter_overrides(source) == {}
    save_tuned(source)
    (source.adapter / "chat_template.jinja").unlink()
    assert load_tokenizer(source).apply_chat_template(CHAT, tokenize=False) == "<s>[user]Hi<|end|>"


@pytest.mark.parametrize("use", [load_tokenizer, adapter_overrides])
def test_adapters_tokenizer_with_more_ids_than_the_model_is_refused(source, use):
    save_tuned(source, "<|one too many|>")
    with pytest.raises(InputError, match="ids up to 260, and the model only 260 rows"):
        use(source)


def test_tokenizer_json_decides_whatever_class_the_config_names(source):
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "12", "34", "1234"]
    merges = [("1", "2"), ("3", "4"), ("12", "34")]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, merges))
    digits = pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    core.save(str(source.folder / "tokenizer.json"))
    (source.folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))

    expected = core.encode("1234").ids
    assert AutoTokenizer.from_pretrained(source.folder)("1234")["input_ids"] != expected
    assert load_tokenizer(source)("1234")["input_ids"] == expected
    assert AutoTokenizer.from_pretrained(output(source, tokenizer_overrides(source)))("1234")["input_ids"] == expected
