"""What several commands say of their results."""

from collections.abc import Mapping, Sequence
from typing import Any

from m3q.configs.manifest import MANIFEST_FILE, Manifest
from m3q.configs.units import size_text


def experts_line(sizes: Mapping[str, Any]) -> str:
    return f"  Experts  {sizes['expert_bits']:.3f} bits a weight, {sizes['stored_bits']:.3f} as stored with scales"


def size_lines(manifest: Manifest) -> list[str]:
    return [
        experts_line(vars(manifest)),
        "  Widths   " + ", ".join(f"{share:.1%} at {bits} bits" for bits, share in manifest.bit_width_shares().items()),
        f"  Size     {size_text(manifest.total_bytes)}, from {size_text(manifest.source['total_bytes'])}",
    ]


def note_lines(manifest: Manifest, notes: Sequence[str] = ()) -> list[str]:
    notes = list(notes)
    if unreached := manifest.unreached_experts():
        notes.append(f"No calibration token reached {unreached} of the experts; see {MANIFEST_FILE}.")
    if absent := [name for name in manifest.left_out if name not in manifest.files]:  # and not merely replaced
        notes.append(f"Left out of the source, for the reasons in {MANIFEST_FILE}: {'; '.join(absent[:8])}.")
    return [f"  Note     {note}" for note in notes]


def table_lines(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    """The first row has the headings, and the first `left` columns are text. An empty column is left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [
        [(str.ljust if place < left else str.rjust)(cell, max(map(len, column))) for cell in column]
        for place, column in enumerate(columns)
    ]
    return [f"  {'  '.join(cells)}".rstrip() for cells in zip(*padded, strict=True)]
