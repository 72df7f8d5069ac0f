"""M3's indexer, which chooses the blocks of keys that each query may see."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.nn.functional import pad, rms_norm

from m3q.formats.base import Shape
from m3q.models.roles import Kind, Role


@dataclass(frozen=True)
class Indexer:
    layers: tuple[int, ...]
    heads: int
    head_size: int
    block_size: int
    kept_blocks: int
    local_blocks: int  # the query's own and those just before it, which always take a place
    norm_epsilon: float

    @property
    def reach(self) -> int:
        """Up to this many tokens every block is kept, and the indexer has no effect."""
        return self.block_size * self.kept_blocks

    def shapes(self, hidden: int) -> dict[Role, Shape]:
        size = self.head_size
        parts = {"q": (self.heads * size, hidden), "k": (size, hidden), "q_norm": (size,), "k_norm": (size,)}
        return {Role(Kind.INDEXER, part, layer): shape for layer in self.layers for part, shape in parts.items()}

    def select(
        self, weights: Mapping[str, torch.Tensor], inputs: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> "Selection":
        """Project the indexer's queries and keys.

        `inputs` are the attention's, `[tokens, hidden]`, and the angles are `[tokens, rotated channels]`.
        """

        def heads(part: str) -> torch.Tensor:
            raw = (inputs @ weights[part].T).unflatten(1, (-1, self.head_size)).transpose(0, 1)
            gain = 1 + weights[f"{part}_norm"].float()
            normed = rms_norm(raw.float(), gain.shape, gain, self.norm_epsilon).to(raw.dtype)
            turned, rest = normed.tensor_split([cos.shape[1]], dim=-1)
            first, second = turned.chunk(2, dim=-1)
            return torch.cat([turned * cos + torch.cat([-second, first], dim=-1) * sin, rest], dim=-1)

        return Selection(self, heads("q"), heads("k"))


@dataclass(frozen=True)
class Selection:
    indexer: Indexer
    queries: torch.Tensor  # [heads, tokens, size]
    keys: torch.Tensor  # [1, tokens, size]

    def visible(self, rows: slice, keys: torch.Tensor) -> torch.Tensor:
        """Return the attention mask, `[heads, rows, keys]`, for these rows' queries: the last tokens of `keys`."""
        queries, length, size = self.queries[:, rows], keys.shape[1], self.indexer.block_size
        positions = torch.arange(length, device=keys.device)
        own = positions[-queries.shape[1] :, None]
        past = positions <= own
        scores = (queries.float() @ keys.float().mT).masked_fill_(~past, -torch.inf)
        blocks = pad(scores, (0, -length % size), value=-torch.inf).unflatten(-1, (-1, size)).amax(-1)
        age = own // size - positions[: blocks.shape[-1]]
        blocks.masked_fill_((age >= 0) & (age < self.indexer.local_blocks), torch.inf)
        best = blocks.topk(min(self.indexer.kept_blocks, blocks.shape[-1])).indices
        kept = torch.zeros_like(blocks, dtype=torch.bool).scatter_(-1, best, True)
        return kept[..., positions // size] & past
