"""`m3q eval --tasks kl` on a quantized granite, against transformers' whole model on the same tokens."""

import argparse
import json
import math
import os
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks.scoring import load_source, swap_in
from benchmarks.texts import MODEL, WINDOW, cut
from benchmarks.watch import watch

TOLERANCE = 0.01


def streamed(checkpoint: Path, windows: torch.Tensor) -> tuple[dict[str, float], dict[str, float]]:
    """The figures that are compared, and some that only m3q has."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["M3Q_CACHE"] = str(scratch / "cache")
        (text := scratch / "windows.jsonl").write_text(json.dumps({"input_ids": windows.flatten().tolist()}))
        flags = "--text", text, "--limit", len(windows), "--seq-len", WINDOW, "--device", "cpu", "-o", scratch / "out"
        watched = watch("eval", checkpoint, "--tasks", "kl", "--reference", MODEL, *flags)
    kl = watched.result["results"]["kl"]
    figures = {key: kl[key] for key in ("mean", "p99", "top1_agreement")}
    figures |= {f"{role}_perplexity": value for role, value in kl["perplexity"].items()}
    return figures, {"noise_floor": kl["noise_floor"]["mean"], "peak_mb": watched.host_bytes / 1e6}


@torch.no_grad()
def whole(checkpoint: Path, windows: torch.Tensor) -> dict[str, float]:
    model = load_source(MODEL)

    def run() -> tuple[torch.Tensor, float]:
        outputs = [model(input_ids=window, labels=window, use_cache=False) for window in windows.split(1)]
        loss = sum(output.loss.item() for output in outputs) / len(outputs)
        return torch.cat([output.logits[0] for output in outputs]).log_softmax(-1), math.exp(loss)

    theirs, reference_perplexity = run()
    swap_in(model, checkpoint)
    ours, candidate_perplexity = run()
    kl = torch.stack([(wanted.exp() * (wanted - found)).sum() for wanted, found in zip(theirs, ours, strict=True)])
    return {
        "mean": kl.mean().item(),
        "p99": kl.quantile(0.99).item(),
        "top1_agreement": (ours.argmax(-1) == theirs.argmax(-1)).double().mean().item(),
        "candidate_perplexity": candidate_perplexity,
        "reference_perplexity": reference_perplexity,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="the folder with wikitext2-test.txt")
    parser.add_argument("--windows", type=int, default=3)
    args = parser.parse_args()
    text = (args.data / "wikitext2-test.txt").read_text(encoding="utf-8")
    windows = cut(AutoTokenizer.from_pretrained(MODEL), text, args.windows)
    (found, more), expected = streamed(args.checkpoint, windows), whole(args.checkpoint, windows)
    worst = max(abs(found[key] / value - 1) for key, value in expected.items())
    print(json.dumps({"m3q": found | more, "transformers": expected, "largest_relative_difference": worst}))
    sys.exit(not worst <= TOLERANCE)


if __name__ == "__main__":
    main()
