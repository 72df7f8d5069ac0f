import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from m3q.data import load_calibration

# Like granite's: it knows neither tools nor reasoning.
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture
def tokenizer():
    """One token a byte, so that tests can count; BOS is 0 and EOS is 1."""
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)


@pytest.fixture
def said():
    return []


@pytest.fixture
def load(tokenizer, said):
    def load(*sources, **options):
        defaults = {
            "load_tokenizer": lambda: tokenizer,
            "vocab_size": 258,
            "samples": None,
            "seq_len": None,
            "default_samples": 8,
            "default_seq_len": 64,
            "seed": 0,
            "say": said.append,
        }
        return load_calibration([str(source) for source in sources], **defaults | options)

    return load


@pytest.fixture
def jsonl(tmp_path):
    def jsonl(rows, name="rows.jsonl"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join("\n" if row is None else json.dumps(row) + "\n" for row in rows))
        return path

    return jsonl
