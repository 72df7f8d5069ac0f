"""Let each layer's experts undo some of the error that the layers before them left in the residual stream.

Part of that error can be predicted from an expert's activations. A ridge regression finds the change to the down
projection that cancels it, before that matrix is rounded. Most of the error is noise, which a regression with
this many weights would gladly learn, so the ridge is stiff and held-out tokens set the length of the step.
"""

from collections.abc import Sequence

import torch

from m3q.distributed.group import ALONE, ProcessGroup
from m3q.quantize.expert_tokens import ExpertTokens
from m3q.quantize.hessian import gram, mean_diagonal, product

_RIDGE_TOKENS_PER_CHANNEL = 100
_CLIP_QUANTILE = 0.9


class Drift:
    def __init__(
        self, missing: torch.Tensor, output_hessian: torch.Tensor, ranks: ProcessGroup = ALONE, experts: int = 0
    ) -> None:
        """`missing` is the source's residual stream less the quantized one, `[tokens, hidden]`. It is used up."""
        # A few tokens, whose routing has flipped or whose activations are huge, would otherwise decide the fit.
        lengths = torch.linalg.vector_norm(missing, dim=1, keepdim=True, dtype=torch.float32)
        self._missing = missing.mul_((lengths.quantile(_CLIP_QUANTILE) / lengths).nan_to_num_(1.0).clamp_(max=1))
        self._output_hessian, self._ranks = output_hessian, ranks
        # Ranks absorb one expert each, then tell each other what they cancelled. The last round has no one to tell.
        self._rounds_left = (experts - 1) // ranks.world_size
        self._absorbed: dict[int, torch.Tensor] = {}  # for a group that runs out of memory and starts again

    def absorb(self, down: torch.Tensor, intermediate: torch.Tensor, sample: ExpertTokens) -> torch.Tensor:
        """The changed down projection. What it cancels is no longer missing for the experts that follow."""
        if sample.seed in self._absorbed:
            return self._absorbed[sample.seed]
        features, missing = (intermediate * sample.routing).to(intermediate.dtype), self._missing[sample.tokens]
        hessian = gram(features[sample.fit])
        unit = mean_diagonal(hessian)
        hessian.div_(unit).diagonal().add_(_RIDGE_TOKENS_PER_CHANNEL * len(hessian) / sample.fitted)
        cross = product(features[sample.fit], missing[sample.fit]) / unit
        change = torch.cholesky_solve(cross, torch.linalg.cholesky(hessian))
        supplied = features @ change.to(features.dtype)

        offered = supplied[sample.held_out].float()
        weighted = offered @ self._output_hessian
        step = ((weighted * missing[sample.held_out]).sum() / (weighted * offered).sum()).nan_to_num_(0).clamp_(0, 1)
        self._absorbed[sample.seed] = (down + step * change.T).to(down.dtype)
        ranks, self._rounds_left = self._ranks if self._rounds_left > 0 else ALONE, self._rounds_left - 1
        for tokens, cancelled in zip(
            ranks.all_gather(sample.tokens), ranks.all_gather(supplied.mul_(-step)), strict=True
        ):
            self._missing.index_add_(0, tokens, cancelled)
        return self._absorbed[sample.seed]

    def forget(self, finished: Sequence[ExpertTokens]) -> None:
        for sample in finished:
            del self._absorbed[sample.seed]
