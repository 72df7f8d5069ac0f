"""Plain NVFP4 rounding of one real-size M3 layer's experts on one GPU: m3q against compressed-tensors."""

import json
import time
from collections.abc import Callable
from importlib.metadata import version

import torch

from benchmarks.fp4_peer import PlainRounding
from benchmarks.generate import m3_config
from m3q.formats import nvfp4
from m3q.kernels import tuning_triton
from m3q.models.families.table import family_of

M3 = family_of(m3_config(1)).architecture(m3_config(1))
REPEATS = 5


def ours(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    return nvfp4.Nvfp4().encode(tuning_triton.round_to_fp4(weight, nvfp4.SCALING))


def layer_seconds(compress: Callable[[torch.Tensor], object], weights: list[torch.Tensor]) -> float:
    """From BF16 on the card to packed tensors on the card. The first round compiles, and the best one counts."""
    times = []
    for _ in range(REPEATS):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for weight in weights:
            compress(weight)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)


def main() -> None:
    shapes = [(2 * M3.expert_width, M3.hidden_size), (M3.hidden_size, M3.expert_width)] * M3.experts
    weights = [torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(0.02) for shape in shapes]
    peer = PlainRounding("nvfp4")
    report = {"card": torch.cuda.get_device_name(), "compressed_tensors": version("compressed-tensors")}
    for name, compress in (("m3q", ours), ("peer", peer.compress)):
        error = (peer.decompress(compress(weights[0])) - weights[0]).float().norm() / weights[0].float().norm()
        report |= {f"{name}_ms": 1e3 * layer_seconds(compress, weights), f"{name}_relative_error": error.item()}
    print(json.dumps(report | {"ratio": report["peer_ms"] / report["m3q_ms"]}, indent=2))


if __name__ == "__main__":
    main()
