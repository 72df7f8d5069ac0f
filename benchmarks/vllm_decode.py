"""Time decoding in vLLM on a GPU, on random weights of MiniMax's real widths, and list each layer's kernels."""

import argparse
import json
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from benchmarks.generate import CONFIGS
from m3q.checkpoint.writer import shard_name, stream_shard, write_index
from m3q.configs.budget import ServeSettings
from m3q.configs.plan import UNQUANTIZED
from m3q.configs.quantization import MIXED
from m3q.formats.base import DTYPES, Scheme, Shape, TensorSpec
from m3q.formats.table import INT, PLAIN, format_named
from m3q.loaders.command import serve_command
from m3q.models.dialects.auto_round import auto_round_config
from m3q.models.families.table import family_of
from m3q.models.roles import DENSE_KINDS, Kind, Role

# Experts take these in turn. Both have a mean of 3.2 bits.
EXPERT_BITS = {"int": (3, 4, 3, 2, 4), "trellis": (3, 3.5, 3, 2.5, 4)}
THINKING_TOKENS = ("<think>", "</think>", "<mm:think>", "</mm:think>")  # the reasoning parsers look for them
_TIMED_STEPS, _PROFILED_STEPS = 64, 16


@cache
def _random_matrix(shape: Shape, scheme: Scheme) -> dict[str, torch.Tensor]:
    """Random codes, with scales of random sign that keep activations near one."""
    if scheme == PLAIN:
        return {"weight": torch.randn(shape).mul_(shape[1] ** -0.5).bfloat16()}

    def parts_of(shape: Shape, size: float) -> dict[str, torch.Tensor]:
        parts = {}
        for suffix, spec in scheme.layout(shape).items():
            if (dtype := DTYPES[spec.dtype]).is_floating_point:
                parts[suffix] = torch.randn(spec.shape).sign_().mul_(size if suffix == scales else 1).to(dtype)
            else:
                parts[suffix] = torch.randint(-(2**31), 2**31, spec.shape, dtype=dtype)
        return parts | ({INT.suffixes[2]: INT.constant_part(shape, scheme)} if scheme.format == INT else {})

    scales = scheme.format.suffixes[1]
    return parts_of(shape, shape[1] ** -0.5 / scheme.format.decode(parts_of((128, 128), 1)).std().item())


def generate(folder: Path, config: dict[str, Any], expert_format: str, bits: Mapping[Kind, int]) -> Path:
    """Write a checkpoint for the plugin. `bits` has the widths of the kinds of matrices that are not routed experts."""
    torch.manual_seed(0)
    family, layers, schemes = family_of(config), defaultdict(dict), {}
    for role, shape in family.architecture(config).shapes().items():
        if role.kind is Kind.ROUTER:
            parts = {"weight": torch.zeros(shape) if role.is_bias else torch.randn(shape) * shape[1] ** -0.5}
        elif len(shape) == 1:  # M3's norms add one to their gain
            parts = {"weight": torch.full(shape, float("text_config" not in config), dtype=torch.bfloat16)}
        else:
            schemes[family.name_of(role)] = scheme = _scheme_of(role, expert_format, bits)
            parts = _random_matrix(shape, scheme)
        layers[role.layer] |= {family.tensor_name(role, suffix): part for suffix, part in parts.items()}

    folder.mkdir(exist_ok=True)
    shards = {shard_name(place, len(layers)): tensors for place, tensors in enumerate(layers.values())}
    for shard, tensors in shards.items():
        stream_shard(folder / shard, {name: TensorSpec.of(part) for name, part in tensors.items()}, tensors.get)
    write_index(folder, list(shards))
    official = family.serving.official_config(config) | {"architectures": [family.serving.model_class]}
    declared = {"dtype": "bfloat16", "quantization_config": auto_round_config(MIXED, schemes, family.layers_prefix)}
    (folder / "config.json").write_text(json.dumps(official | declared))
    words = {word: number for number, word in enumerate(("end", *THINKING_TOKENS))}
    Tokenizer(WordLevel(words, "end")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    _random_matrix.cache_clear()
    return folder


def _scheme_of(role: Role, expert_format: str, bits: Mapping[Kind, int]) -> Scheme:
    if role.expert is not None:
        widths = EXPERT_BITS[expert_format]
        return format_named(expert_format).scheme(widths[role.expert % len(widths)], 128)
    return PLAIN if bits.get(role.kind, UNQUANTIZED) == UNQUANTIZED else INT.scheme(bits[role.kind], 128)


def start(folder: Path, flags: Sequence[str] = ()) -> Any:
    """Return the engine that `m3q serve FOLDER -- FLAGS` would start, in this process and with no server."""
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    from vllm import LLM, EngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    command, _ = serve_command(str(folder), ServeSettings(vllm_args=tuple(flags)))
    print(*command, flush=True)
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    parsed = parser.parse_args(command[1:])
    parsed.model = parsed.model_tag
    return LLM.from_engine_args(EngineArgs.from_cli_args(parsed))


def decode(llm: Any, batch: int, context: int) -> tuple[float, list[dict[str, Any]]]:
    """Return the seconds of a step in which `batch` sequences each get a token, and the profiled steps' kernels."""
    from vllm import SamplingParams

    engine, vocabulary = llm.llm_engine, llm.llm_engine.model_config.get_vocab_size()
    settings = SamplingParams(max_tokens=1024, ignore_eos=True, detokenize=False)
    names = [f"{batch}-{number}" for number in range(batch)]
    for name in names:
        engine.add_request(name, {"prompt_token_ids": torch.randint(vocabulary, (context,)).tolist()}, settings)
    while len(engine.step()) < batch:  # until every prompt has been read
        if not engine.has_unfinished_requests():
            raise SystemExit(f"vLLM's cache cannot hold {batch} × {context} tokens. Lower --batches or --context.")

    def steps(count: int) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(count):
            engine.step()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / count

    steps(_PROFILED_STEPS)
    seconds = steps(_TIMED_STEPS)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        steps(_PROFILED_STEPS)
    engine.abort_request(names)
    with tempfile.NamedTemporaryFile("r") as trace:
        profile.export_chrome_trace(trace.name)
        events = json.loads(Path(trace.name).read_text())["traceEvents"]
    return seconds, [event for event in events if event.get("cat") == "kernel"]


def report(kernels: Sequence[Mapping[str, Any]], layers: int) -> None:
    """Print the kernels by name and grid. Where they overlap, each gets the time since the one before it ended."""
    launches, busy_until = defaultdict(list), 0
    for event in sorted(kernels, key=lambda event: event["ts"] + event["dur"]):
        start, busy_until = max(event["ts"], busy_until), event["ts"] + event["dur"]
        name = event["name"].removeprefix("void ")[:64]
        launches[name, tuple(event["args"]["grid"])].append({"ts": start, "dur": busy_until - start})
    counts = {key: round(len(events) / _PROFILED_STEPS) for key, events in launches.items()}
    for title, is_inside in (("in each layer", True), ("in the rest of the step", False)):
        rows = [(key, count) for key, count in counts.items() if count and (count >= layers) == is_inside]
        share = _PROFILED_STEPS * (layers if is_inside else 1)
        times = [sum(event["dur"] for event in launches[key]) / share for key, _ in rows]
        print(f"  kernels {title}: {sum(times):.0f} µs")
        for ((name, grid), count), microseconds in zip(rows, times, strict=True):
            print(f"  {microseconds:9.1f} µs  {count * _PROFILED_STEPS / share:4.1f} ×  {name}  {grid}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to vLLM.", allow_abbrev=False)
    parser.add_argument("family", choices=CONFIGS)
    parser.add_argument("format", choices=EXPERT_BITS)
    parser.add_argument("--layers", type=int, default=4, choices=range(3, 63), metavar="N")
    parser.add_argument("--dense-bits", type=int, default=8)
    parser.add_argument("--head-bits", type=int, default=UNQUANTIZED, help="of the embedding too")
    parser.add_argument("--batches", type=int, nargs="+", default=[1], help="a random model uses too few experts")
    parser.add_argument("--context", type=int, default=2048)
    args, flags = parser.parse_known_args()
    bits = dict.fromkeys(DENSE_KINDS, args.dense_bits) | dict.fromkeys((Kind.HEAD, Kind.EMBEDDING), args.head_bits)
    flags = ["--max-num-seqs", str(max(args.batches)), *flags]
    with tempfile.TemporaryDirectory() as folder:
        llm = start(generate(Path(folder), CONFIGS[args.family](args.layers), args.format, bits), flags)
    for batch in args.batches:
        seconds, kernels = decode(llm, batch, args.context)
        print(
            f"{args.family} {args.format}, batch {batch}: a step of {args.layers} layers takes {seconds * 1e6:.0f} µs"
        )
        report(kernels, args.layers)


if __name__ == "__main__":
    main()
