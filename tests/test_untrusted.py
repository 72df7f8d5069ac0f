"""A checkpoint may be damaged or hostile. docs/limits.md states what is held here."""

import json
import pickle
import shlex
import shutil

import pytest

from m3q.cli.terminal import Terminal
from m3q.configs.stored import MAX_JSON_BYTES
from tests import runs, tiny
from tests.eval import tasks

SHARD = "model-00002-of-00002.safetensors"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
RTN = ("--effort", "rtn")
SECRET = "hf_" + "aB3" * 12


def commands(source, scratch):
    """The words of each."""
    data = ("--calib", text_file(scratch), "--samples", 1, "--seq-len", 32)
    cpu = ("--device", "cpu")
    return {
        "plan": ("plan", source, "--bits", 3.2),
        "inspect": ("inspect", source),
        "verify": ("verify", source),
        "serve": ("serve", source, "--print"),
        "quantize": ("quantize", source, "-o", scratch / "quantize", "--bits", 3.2, *RTN, *data, *cpu),
        "convert": ("convert", source, "-o", scratch / "convert", "--target", "bf16", *cpu),
        "eval": ("eval", source, "-o", scratch / "eval", "--tasks", "kl", "--limit", 1, "--seq-len", 16, *cpu),
    }


def text_file(folder):
    row = {"messages": [{"role": "user", "content": "A question that is long enough to fill one window of tokens."}]}
    tasks.write_rows(folder / "chat.jsonl", [row])
    return folder / "chat.jsonl"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def link_outside(folder, name):
    (folder / name).symlink_to((folder / name).rename(folder.parent / name))


def write(name, text):
    return lambda folder: (folder / name).write_text(text)


def configure(**changes):
    return lambda folder: edit(folder / "config.json", **changes)


def huge_header(folder):
    with (folder / SHARD).open("wb") as file:
        file.write((MAX_JSON_BYTES + 1).to_bytes(8, "little"))
        file.truncate(2 * MAX_JSON_BYTES)  # sparse


def with_tensor(name):
    return lambda folder: tiny.save(folder, (found := tiny.read(folder)) | {name: found["model.norm.weight"]})


# `plan` needs no shard, and `inspect` describes a checkpoint whose weights are the wrong ones.
ALL, OF_SHARDS, OF_WEIGHTS = (), ("plan",), ("plan", "inspect")
DAMAGE = {
    f"{SHARD} is cut short": (lambda f: (f / SHARD).write_bytes((f / SHARD).read_bytes()[:-9]), OF_SHARDS),
    f"{SHARD} has 4 bytes that": (lambda f: (f / SHARD).write_bytes((f / SHARD).read_bytes() + b"more"), OF_SHARDS),
    f"{SHARD} is a Git LFS pointer": (write(SHARD, POINTER), OF_SHARDS),
    f"{SHARD} is a link that points outside": (lambda f: link_outside(f, SHARD), OF_SHARDS),
    f"{SHARD} is larger than the limit": (huge_header, OF_SHARDS),
    "control characters": (with_tensor("x\nIt passed."), OF_SHARDS),
    "config.json calls for": (configure(intermediate_size=256), OF_WEIGHTS),
    **{
        f"{name} is a Git LFS pointer": (write(name, POINTER), ALL)
        for name in ("tokenizer.json", "chat_template.jinja", "config.json", "model.safetensors.index.json")
    },
    "tokenizer.json is a link that points outside": (lambda f: link_outside(f, "tokenizer.json"), ALL),
    "config.json is nested deeper": (configure(extra=json.loads("[" * 99 + "]" * 99)), ALL),
    "up to 262144 for hidden_size": (configure(hidden_size=2**40), ALL),
    "limit of 65,536 in all": (configure(num_hidden_layers=512, num_local_experts=1024), ALL),
    "num_experts_per_tok 9, but num_local_experts 8": (configure(num_experts_per_tok=9), ALL),
    "would download and run code": (configure(attn_implementation="someone/kernel"), ALL),
    "line break in quantization_config": (configure(quantization_config={"quant_method": "a\nIt passed."}), ALL),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_every_command_refuses_by_name_and_leaves_nothing(editable, tmp_path, message):
    (damage, spared), source = DAMAGE[message], editable("m2")
    damage(source)
    for name, words in commands(source, tmp_path).items():
        if name not in spared:
            run = runs.command(*words, status=1 if name == "verify" else 2)
            assert message in run.stderr + run.stdout, name
            assert not (tmp_path / name).exists()


def test_index_with_too_many_tensors_is_refused(trained, monkeypatch):
    monkeypatch.setattr("m3q.checkpoint.reader.MAX_TENSORS", 10)
    assert "index.json holds more than the limit of 10" in runs.command("inspect", trained("m2"), status=2).stderr


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("tokenizer_class", ["PreTrainedTokenizerFast", "Marking"])
def test_no_code_of_the_checkpoint_runs(editable, tmp_path, monkeypatch, tokenizer_class):
    mark, classes = tmp_path / "mark", ("AutoConfig", "AutoModel", "AutoModelForCausalLM")
    source = editable("m2", auto_map=dict.fromkeys(classes, "marking.Marking"))
    (source / "marking.py").write_text(f"open({str(mark)!r}, 'w')\nclass Marking: pass\n")
    automatic = {"AutoTokenizer": ["marking.Marking", "marking.Marking"]}
    edit(source / "tokenizer_config.json", auto_map=automatic, tokenizer_class=tokenizer_class, trust_remote_code=True)
    escape = f"{{{{ cycler.__init__.__globals__.__builtins__.open({str(mark)!r}, 'w') }}}}"
    (source / "chat_template.jinja").write_text(escape)
    for name in ("pytorch_model.bin", "tokenizer.pkl", "training_args.bin"):
        (source / name).write_bytes(pickle.dumps(Marker(mark)))
    monkeypatch.setattr("builtins.input", lambda *_: "y")  # transformers may ask

    said = {name: runs.command(*words).stderr for name, words in commands(source, tmp_path).items()}
    assert "the chat template refuses them" in said["quantize"]
    assert not mark.exists()

    from jinja2 import Template

    Template(escape).render()  # outside the sandbox it does leave its mark
    assert mark.exists()


def test_serve_trusts_remote_code_only_if_the_user_tells_vllm_to(editable):
    source = editable("m2", auto_map={"AutoConfig": "marking.Marking"})
    assert "trust" not in runs.command("serve", source, "--print").stdout.replace(str(source), "")
    assert runs.command("serve", source, "--print", "--", "--trust-remote-code").stdout.endswith(
        " --trust-remote-code\n"
    )


@pytest.mark.parametrize("name", ["quantize", "convert"])
def test_links_to_private_files_are_not_followed_into_an_output(editable, tmp_path, name):
    source = editable("m2")
    (source / ".git").mkdir()
    for private in (tmp_path / "private", source / ".git/config"):
        private.write_text(f"---\nlicense: {SECRET}\n---")
    (source / "terms").write_text("terms")
    links = {"README.md": "../private", "NOTICE": ".git/config", "home": "..", "LICENSE": "terms"}
    for link, target in links.items():
        (source / link).symlink_to(target)

    run = runs.command(*commands(source, tmp_path)[name], folder=tmp_path / name)
    written = runs.contents(run.folder)
    assert written["LICENSE"] == b"terms" and not any(SECRET.encode() in content for content in written.values())
    assert run.manifest["left_out"].keys() == {"README.md", "NOTICE", "home", "terms"}


def test_pointer_among_the_side_files_is_not_copied(editable, tmp_path):
    source = editable("m2")
    (source / "draft").mkdir()
    for name in ("draft/model.safetensors", "pytorch_model.bin"):
        (source / name).write_text(POINTER)
    assert "draft/model.safetensors is a Git LFS" in runs.convert(source, tmp_path / "out", status=2).stderr
    shutil.rmtree(source / "draft")
    assert "pytorch_model.bin" in runs.convert(source, tmp_path / "out").manifest["left_out"]


def test_names_stay_text_in_the_terminal_the_card_and_the_commands(editable, tmp_path):
    name = "m2 $(touch x); `id` [link=a]<img src=x>|\x1b[2J"
    source = editable("m2", name=name)
    for file in (f"{name}.bin", "two\n# lines"):
        (source / file).touch()
    said = {key: runs.command(*words) for key, words in commands(source, tmp_path).items()}
    for run in said.values():
        assert "\x1b" not in run.stdout + run.stderr and "\n# lines" not in run.stdout + run.stderr
    shown = str(source).replace("\x1b", r"\x1b")
    assert shown in said["quantize"].stderr
    assert shlex.split(said["serve"].stdout)[:3] == ["vllm", "serve", shown]
    assert shlex.split(said["plan"].stdout.partition("Next: ")[2])[:3] == ["m3q", "quantize", shown]

    from markdown_it import MarkdownIt

    page = MarkdownIt().enable("table").render((tmp_path / "convert/README.md").read_text())
    assert page.count("&lt;img src=x&gt;") == 3 and "<img" not in page and page.count("<h1>") == 1
    assert not any(b"<img src=x" in text for key, text in runs.contents(tmp_path / "eval").items() if ".html" in key)


def test_access_tokens_reach_no_output_and_no_message(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    words, address = commands(trained("m2"), tmp_path), f"https://me:{SECRET[3:]}@127.0.0.1/a/b?token={SECRET[3:]}"
    said = [runs.command(*words[name]) for name in ("quantize", "convert", "eval")]
    said += [
        runs.command("inspect", address, "--debug", status=2),
        runs.command(*words["quantize"], "--calib", address, "--json", status=2),
        runs.command(*words["eval"], "--text", address, "--json", status=2),
    ]
    assert not any(SECRET[3:] in run.stdout + run.stderr for run in said)
    assert not any(SECRET[3:].encode() in content for content in runs.contents(tmp_path).values())


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (
            "GET https://me:word@host/a?x=1&X-Amz-Signature=abc failed",
            "GET https://***@host/a?x=1&X-Amz-Signature=*** failed",
        ),
        (f"Bearer {SECRET}", "Bearer ***"),
        ("Bearer from-the-environment", "Bearer ***"),
        (
            "vllm serve a --api-key one 'and two' --port 1 --hf-token=b",
            "vllm serve a --api-key *** --port 1 --hf-token=***",
        ),
        ("owner/name@main has no hf_quant_config.json", "owner/name@main has no hf_quant_config.json"),
    ],
)
def test_messages_hide_secrets(capsys, monkeypatch, text, shown):
    monkeypatch.setenv("HF_TOKEN", "from-the-environment")
    Terminal().say(text)
    assert capsys.readouterr().err == f"{shown}\n"
