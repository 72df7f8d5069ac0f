"""Quantize a tiny checkpoint with auto-round alone. It patches transformers, so this runs as its own process."""

import sys
from pathlib import Path

import torch
from auto_round import AutoRound

from tests import tiny

source, output = map(Path, sys.argv[1:])
model = tiny.load(source)
# Given any layer_config, auto-round 0.16.1 fails on M3's renaming rules.
widths = (
    {"ignore_layers": "indexer"} if hasattr(model.config, "text_config") else {"layer_config": {"experts": {"bits": 3}}}
)
peer = AutoRound(
    model,
    tiny.tokenizer(),
    scheme="W4A16",
    **widths,
    iters=0,
    disable_opt_rtn=True,
    device_map="cpu",
    amp=False,
    enable_torch_compile=False,
)
model, _ = peer.quantize()
with torch.no_grad():
    logits = model.float()(input_ids=tiny.windows(2, 48, seed=6)).logits
peer.save_quantized(str(output), format="auto_round:auto_gptq")
torch.save(logits, output.with_name("logits.pt"))
