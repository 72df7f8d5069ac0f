"""The rotary embedding of M3's vision tower, over time, height and width."""

import torch

from vllm_torch_kernels.release import replace


def _tables(by_time, by_height, by_width, grids, merge):
    """Cosines and sines, `[axis, patch, frequency]`. Patches come in the order in which they are merged."""
    places = []
    for frames, height, width in grids:
        axes = torch.stack(torch.meshgrid(*map(torch.arange, (frames, height, width)), indexing="ij"))
        places.append(axes.view(3, frames, height // merge, merge, width // merge, merge).transpose(3, 4).flatten(1))
    angles = torch.cat(places, dim=1)[..., None] * torch.cat([by_time, by_height, by_width])
    return angles.cos(), angles.sin()


def _rotate(q, k, cos, sin, sections, head_size, rotary_dim, **_):
    cos, sin = (
        torch.cat([part[axis] for axis, part in enumerate(t.split(sections, -1))], -1)[:, None] for t in (cos, sin)
    )
    for heads in (q, k):
        turned = heads.unflatten(1, (-1, head_size))[..., :rotary_dim]
        first, second = turned.chunk(2, -1)
        turned.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))
    return q, k


def install():
    from vllm.models.minimax_m3.common import vision_tower

    replace(vision_tower, triton_mrope=_rotate, VitMropeSetup=lambda: _tables)
