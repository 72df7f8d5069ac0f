"""The yardstick's token windows: WikiText-2 and GSM8K, cut into 512 tokens."""

import fractions
import heapq
import inspect
import json
import textwrap
from itertools import islice
from pathlib import Path
from typing import Any

import torch

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
WINDOW = 512


def cut(tokenizer: Any, text: str, count: int, skip: int = 0) -> torch.Tensor:
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    return torch.tensor(ids[skip * WINDOW : (skip + count) * WINDOW]).view(count, WINDOW)


def gsm_text(path: Path) -> str:
    with path.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in islice(lines, 1000)]
    return "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in rows)


def calibration_windows(tokenizer: Any, data: Path) -> torch.Tensor:
    """32 windows of each training text, alternating."""
    wiki = cut(tokenizer, (data / "wikitext2-valid.txt").read_text(encoding="utf-8"), 32)
    gsm = cut(tokenizer, gsm_text(data / "gsm8k-train.jsonl"), 32)
    return torch.stack([wiki, gsm], dim=1).flatten(0, 1)


def write_windows(path: Path, windows: torch.Tensor) -> Path:
    path.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in windows.tolist()))
    return path


def unlike_windows(tokenizer: Any) -> dict[str, torch.Tensor]:
    """Texts of kinds that the yardstick does not calibrate on. The prose is model-written."""
    prose = (Path(__file__).parent / "german_and_italian.txt").read_text(encoding="utf-8")
    code = [cut(tokenizer, inspect.getsource(module), 1, skip=3) for module in (fractions, heapq, textwrap)]
    languages = cut(tokenizer, prose, 4)
    return {"languages": languages, "code": torch.cat(code), "demo": torch.cat([languages[:1], code[0]])}


def test_windows(tokenizer: Any, data: Path) -> dict[str, torch.Tensor]:
    return {
        "wiki": cut(tokenizer, (data / "wikitext2-test.txt").read_text(encoding="utf-8"), 16),
        "gsm": cut(tokenizer, gsm_text(data / "gsm8k-test.jsonl"), 8),
        **unlike_windows(tokenizer),
    }
