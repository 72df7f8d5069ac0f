"""What `m3q quantize --rehearse` says at its end."""

from typing import Any

from m3q.cli.outcome import Outcome
from m3q.configs.units import duration_text, size_text


def rehearsal_summary(found: dict[str, Any]) -> Outcome:
    work, reading = duration_text(found["seconds"]), duration_text(found["read_seconds"])
    rate = size_text(found["read_bytes_per_second"])
    lines = [
        f"Quantized, converted and verified {found['rehearsed_layers']} of {found['layers']} layers in "
        f"{duration_text(found['rehearsal_seconds'])}, and kept nothing. The full run:",
        f"  Size     {size_text(found['total_bytes'])}, with experts at {found['expert_bits']:.3f} bits",
        f"  Time     about {work}, by extrapolation",
        f"  Reading  up to {reading} at the {rate}/s seen here, partly during that time",
        *(f"  Warning  {warning}" for warning in found["warnings"]),
        "Next: the same command without --rehearse.",
    ]
    return Outcome(found, "\n".join(lines))
