"""`m3q quantize`: its flags and its summary."""

import shlex
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from m3q.cli.outcome import DebugFlag, JsonFlag, Outcome, conclude
from m3q.cli.terminal import Terminal
from m3q.configs.effort import Effort
from m3q.configs.manifest import MANIFEST_FILE, Manifest
from m3q.configs.paths import user_path
from m3q.configs.recipe import DEFAULT_DENSE_BITS, DEFAULT_GROUP_SIZE, DEMO_MODEL, Engine, Mix, Recipe
from m3q.configs.units import duration_text, size_text


def quantize(
    source: Annotated[
        str | None, Argument(metavar="[SRC]", help="A folder, or a hub id with an optional @revision.")
    ] = None,
    bits: Annotated[
        float | None,
        Option(help="Ceiling on the mean width of routed-expert weights, scales not counted: 2 to 8."),
    ] = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Output folder.", show_default="NAME-BITSbit")] = None,
    dense_bits: Annotated[
        int | None,
        Option(
            help="Width of attention, shared-expert and dense MLP matrices; 16 leaves them alone.",
            show_default=str(DEFAULT_DENSE_BITS),
        ),
    ] = None,
    group_size: Annotated[
        int | None,
        Option(help="Inputs that share a scale: 32, 64 or 128.", show_default=str(DEFAULT_GROUP_SIZE)),
    ] = None,
    mix: Annotated[Mix, Option(help="Choose widths for each expert, or one for each layer.")] = Mix.EXPERT,
    calib: Annotated[
        list[str] | None,
        Option(metavar="FILE|DATASET", help="Calibration data; may be repeated.", show_default="a broad mix"),
    ] = None,
    samples: Annotated[int | None, Option(help="Calibration windows.", show_default="by effort")] = None,
    seq_len: Annotated[int | None, Option(help="Tokens in a window.", show_default="by effort")] = None,
    effort: Annotated[
        Effort | None, Option(help="rtn is plain rounding.", show_default="standard on a GPU, fast on a CPU")
    ] = None,
    engine: Annotated[Engine, Option(help="Whose tuner rounds the weights.")] = Engine.M3Q,
    plan: Annotated[Path | None, Option(help="Take the widths from this plan file.")] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    seed: int = 0,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an earlier m3q result, once the new one is complete.")
    ] = False,
    as_json: JsonFlag = False,
    debug: DebugFlag = False,
) -> None:
    """Quantize a checkpoint's experts to a mean width. After an interruption, the same command goes on."""

    def work(terminal: Terminal) -> Outcome:
        started = time.monotonic()
        recipe = Recipe(
            bits=bits,
            dense_bits=dense_bits,
            group_size=group_size,
            mix=mix,
            calib=tuple(calib or ()),
            samples=samples,
            seq_len=seq_len,
            effort=effort,
            engine=engine,
            plan=plan and user_path(plan),
            device=device,
            seed=seed,
        )
        if source is None:
            terminal.say(f"No source was given, so this uses the demo model, {DEMO_MODEL}.")
        from m3q.quantize.run import quantize as run

        folder, manifest = run(source or DEMO_MODEL, recipe, output, overwrite=overwrite, progress=terminal)
        return _summary(folder, manifest, time.monotonic() - started)

    conclude(work, as_json=as_json, debug=debug)


def _summary(folder: Path, manifest: Manifest, seconds: float) -> Outcome:
    next_command = f"m3q convert {shlex.quote(str(folder))} --target vllm-native"
    widths, unreached = manifest.width_shares(), manifest.unreached_experts()
    lines = [
        f"Finished {folder} in {duration_text(seconds)}.",
        f"  Experts  {manifest.expert_bits:.3f} bits a weight, {manifest.stored_bits:.3f} as stored with scales",
        "  Widths   " + ", ".join(f"{share:.1%} at {bits} bits" for bits, share in widths.items()),
        f"  Size     {size_text(manifest.total_bytes)}, from {size_text(manifest.source['total_bytes'])}",
    ]
    if unreached:
        lines.append(f"  Note     no calibration token reached {unreached} of the experts; see {MANIFEST_FILE}")
    if manifest.left_out:
        lines.append(f"  Note     {len(manifest.left_out)} items of the source were left out; see {MANIFEST_FILE}")
    data = {
        "output": str(folder),
        "expert_bits": manifest.expert_bits,
        "stored_bits": manifest.stored_bits,
        "total_bytes": manifest.total_bytes,
        "unreached_experts": unreached,
        "seconds": seconds,
        "next": next_command,
    }
    return Outcome(data, "\n".join([*lines, f"Next: {next_command}", "(Stock vLLM misreads this folder as it is.)"]))
