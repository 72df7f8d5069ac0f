"""The trellis's Viterbi search on a GPU of SM80 or later. See `trellis_search.cu`."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import torch

from m3q.formats.trellis.code import LARGEST_TARGET, RING_STEPS, SEAM_STEPS, Code, codewords
from m3q.kernels.nvrtc import library

DEFINES = {"THREADS": 256, "BLOCKS": 2, "SEAM_STEPS": SEAM_STEPS, "LARGEST_TARGET": LARGEST_TARGET}
_RINGS_PER_BLOCK = 16
_SCRATCH_BYTES = 2**30


def cuda_search(targets: torch.Tensor, doublings: torch.Tensor, codes: Sequence[Code]) -> torch.Tensor:
    """A `Search`, as `formats/trellis/viterbi.py` defines it. All bit widths take one launch."""
    entries, terms = _tables(tuple(codes), targets.device)
    lists, rings = targets.shape[:2].numel(), targets.shape[2]
    most_states = max(code.states for code in codes)
    costs_per_block = (RING_STEPS + 1) * most_states * _RINGS_PER_BLOCK
    blocks = min(lists * -(-rings // _RINGS_PER_BLOCK), _SCRATCH_BYTES // (4 * costs_per_block))
    scratch = targets.new_empty(blocks, costs_per_block)
    windows = targets.new_empty(*targets.shape[:-1], RING_STEPS, dtype=torch.int32)
    given = targets.contiguous(), doublings.int().contiguous()
    arguments = *given, lists, rings, entries, len(codes), terms, scratch, most_states, windows
    with torch.cuda.device(targets.device):
        kernels = library("trellis_search.cu", targets.device, torch.float16, **DEFINES)
        kernels.launch("search", (blocks, 1), DEFINES["THREADS"], *arguments)
    return windows


@lru_cache(maxsize=8)  # a copy to the GPU for every launch would make the host wait
def _tables(codes: tuple[Code, ...], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The kernel's `Code` for each member of a batch, and the terms of all their windows."""
    terms = {code: _terms(code, device) for code in dict.fromkeys(codes)}
    starts = dict(zip(terms, accumulate(map(len, terms.values()), initial=0), strict=False))
    entries = [(code.step_bits, code.window_bits - code.step_bits, code.multiplier, starts[code]) for code in codes]
    return torch.tensor(entries, device=device).int(), torch.cat(list(terms.values()))


def _terms(code: Code, device: torch.device) -> torch.Tensor:
    """F16 `[vectors, 8]`, in the order in which lanes load them as B operands."""
    if code.is_escape:
        return torch.zeros(1, 8, dtype=torch.float16, device=device)
    points = codewords(code, device)
    squares = points.square().sum(1, keepdim=True)
    terms = torch.cat([points, squares % 256, squares // 256], dim=1).half()
    # A window is: register, set, lane % 4 of its state, job | pair of origins, member of the pair | half of the terms.
    split = terms.view(4, 2, 4, code.states // 32, 2 ** (code.step_bits - 1), 2, 2, 2)
    return split.permute(3, 4, 2, 5, 1, 6, 0, 7).reshape(-1, 8)
