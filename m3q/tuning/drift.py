"""Let each layer's experts undo some of the error that the layers before them left in the residual stream.

Part of that error can be predicted from an expert's activations. A ridge regression finds the change to the down
projection that cancels it, before that matrix is rounded. Most of the error is noise, which a regression with
this many weights would gladly learn, so the ridge is stiff and held-out tokens set the length of the step.
"""

import torch

from m3q.tuning.curvature import gram, mean_diagonal, product
from m3q.tuning.samples import Sample

_RIDGE_TOKENS_PER_CHANNEL = 100
_CLIP_QUANTILE = 0.9


class Drift:
    def __init__(self, missing: torch.Tensor, metric: torch.Tensor) -> None:
        """`missing` is the source's residual stream less the quantized one, `[tokens, hidden]`. It is used up."""
        # A few tokens, whose routing has flipped or whose activations are huge, would otherwise decide the fit.
        lengths = torch.linalg.vector_norm(missing, dim=1, keepdim=True, dtype=torch.float32)
        self._missing = missing.mul_((lengths.quantile(_CLIP_QUANTILE) / lengths).nan_to_num_(1.0).clamp_(max=1))
        self._metric = metric

    def absorb(self, down: torch.Tensor, middle: torch.Tensor, sample: Sample) -> torch.Tensor:
        """The changed down projection. What it cancels is no longer missing for the experts that follow."""
        features, missing = (middle * sample.routing).to(middle.dtype), self._missing[sample.tokens]
        moment = gram(features[sample.fit])
        unit = mean_diagonal(moment)
        moment.div_(unit).diagonal().add_(_RIDGE_TOKENS_PER_CHANNEL * len(moment) / sample.fitted)
        cross = product(features[sample.fit], missing[sample.fit]) / unit
        change = torch.cholesky_solve(cross, torch.linalg.cholesky(moment))
        supplied = features @ change.to(features.dtype)

        offered = supplied[sample.held_out].float()
        weighted = offered @ self._metric
        step = ((weighted * missing[sample.held_out]).sum() / (weighted * offered).sum()).nan_to_num_(0).clamp_(0, 1)
        self._missing.index_add_(0, sample.tokens, supplied.mul_(-step))
        return (down + step * change.T).to(down.dtype)
