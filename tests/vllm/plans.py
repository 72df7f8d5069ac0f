"""Checkpoints that hold every width that the plugin serves."""

import json

from tests import runs

EXPERT_WIDTHS = {
    "int": {"gate_up": [2, 3, 4, 8, 3, 3, 4, 2], "down": [3, 2, 8, 4, 4, 3, 2, 8]},
    "trellis": {"gate_up": [1.5, 2, 2.5, 3, 3.5, 4, 8, 3], "down": [3, 8, 4, 3.5, 3, 2.5, 2, 1.5]},
}
DENSE_WIDTHS = {"attention_qkv": 6, "attention_o": 5, "head": 8, "embedding": 8}


def with_every_width(source, scratch, layers, format="int", dense_widths=DENSE_WIDTHS, device="cpu"):
    """Round `source` into `scratch`. `layers` are those with experts, and unnamed dense matrices get 8 bits."""
    plan = {"format": "m3q-plan", "version": 2, "expert_format": format, "group_size": 128, "dense_bits": 8}
    plan["layers"] = dict.fromkeys(layers, EXPERT_WIDTHS[format])
    plan["pins"] = [{"role": role, "bits": bits} for role, bits in dense_widths.items()]
    (scratch / "plan.json").write_text(json.dumps(plan))
    flags = "--plan", scratch / "plan.json", "--effort", "rtn", "--device", device
    flags += "--calib", runs.windows_file(scratch), "--samples", 1  # for the KV cache's scales, as most outputs have
    runs.command("quantize", source, *flags, "-o", scratch / "out")
    return scratch / "out"
