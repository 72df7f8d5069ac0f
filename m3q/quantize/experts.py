"""Tune a group of routed experts: LDLQ for gate+up, a refit of down and its LDLQ, then sign descent on both."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import torch

from m3q.configs.recipe import Tuning
from m3q.formats.base import Scheme
from m3q.formats.quantizer import FusedQuantizer, Quantized
from m3q.models.activation import Activation
from m3q.models.layer import Expert
from m3q.models.roles import DOWN, GATE_UP
from m3q.quantize.drift import Drift
from m3q.quantize.expert_tokens import ExpertTokens
from m3q.quantize.hessian import damped, fast_f32_products, gram, mean_diagonal, product, with_extra_damping
from m3q.quantize.ldlq import FinalRounding, Rounding, round_batch
from m3q.quantize.sign_sgd import SignSGD
from m3q.quantize.tolerance import EXTRA_DAMPINGS, NO_DAMPING, Damping, largest_error, strays

# Chosen on granite, on validation text. All of them lean on a prior: other text must not suffer.
_INPUT_DAMPING = 0.23
_GATE_UP_OUTPUT_DAMPING = 0.2
_PRIOR_TOKENS_PER_CHANNEL = 16


class ExpertJob(NamedTuple):
    source: Expert
    sample: ExpertTokens
    gate_up_scheme: Scheme
    down_scheme: Scheme


@dataclass(frozen=True)
class TunedExpert:
    gate_up: Quantized
    down: Quantized
    # Relative squared error of the output, under the layer's output Hessian, on tokens that nothing was fitted to.
    error: float
    error_before_descent: float


class ExpertTuner:
    def __init__(
        self,
        inputs: torch.Tensor,
        activation: Activation,
        output_hessian: torch.Tensor,
        tuning: Tuning,
        kernels: ModuleType,
    ) -> None:
        """`inputs` are all the layer's tokens, `[tokens, hidden]`; `output_hessian` is that of the layer's output."""
        self._inputs, self._activation = inputs, activation
        self._output_hessian, self._fast_output_hessian = output_hessian, output_hessian.to(inputs.dtype)
        self._tuning, self._kernels = tuning, kernels
        stride = max(len(inputs) // (_PRIOR_TOKENS_PER_CHANNEL * inputs.shape[1]), 1)
        self._input_prior = damped(gram(inputs[::stride].contiguous()), 0)

    def tune(self, jobs: Sequence[ExpertJob], drift: Drift | None = None) -> list[TunedExpert]:
        if not jobs[0].gate_up_scheme.format.is_tuned:
            return list(map(self._round_plainly, jobs))
        with fast_f32_products():
            gate_up, intermediates = self._round_gate_up(jobs)
            aimed = jobs
            if drift:
                aimed = [
                    job._replace(
                        source=job.source._replace(down=drift.absorb(job.source.down, intermediate, job.sample))
                    )
                    for job, intermediate in zip(jobs, intermediates, strict=True)
                ]
            tuned = self._descend(aimed, gate_up, self._round_down(aimed, gate_up, intermediates), intermediates)
            del gate_up, intermediates
            tuned = [self._within_tolerance(job, result) for job, result in zip(jobs, tuned, strict=True)]
        if drift:
            drift.forget([job.sample for job in jobs])
        return tuned

    def _within_tolerance(self, job: ExpertJob, tuned: TunedExpert) -> TunedExpert:
        """Return `tuned`, or if a matrix strays from the source, tune again with more damping and no drift to undo."""
        gate_up_limit, down_limit = (
            largest_error(job.gate_up_scheme),
            largest_error(job.down_scheme, [job.gate_up_scheme]),
        )
        damping = {GATE_UP: NO_DAMPING, DOWN: NO_DAMPING}
        untried = {GATE_UP: iter(EXTRA_DAMPINGS), DOWN: iter(EXTRA_DAMPINGS)}
        while True:
            if strays(tuned.gate_up.decode(), job.source.gate_up, GATE_UP, gate_up_limit):
                part = GATE_UP
            elif strays(tuned.down.decode(), job.source.down, DOWN, down_limit):
                part = DOWN
            else:
                return tuned
            if (stronger := next(untried[part], None)) is None:
                return self._round_plainly(job)
            damping[part] = stronger
            gate_up, intermediates = self._round_gate_up([job], damping[GATE_UP])
            (tuned,) = self._descend(
                [job], gate_up, self._round_down([job], gate_up, intermediates, damping[DOWN]), intermediates
            )

    def _round_plainly(self, job: ExpertJob) -> TunedExpert:
        source, _, *schemes = job
        pairs = zip(source, schemes, strict=True)
        return self._judged(
            job, *(scheme.format.round_to_nearest(each, scheme, self._kernels) for each, scheme in pairs)
        )

    def _judged(self, job: ExpertJob, gate_up: Quantized, down: Quantized) -> TunedExpert:
        inputs = self._inputs[job.sample.tokens[job.sample.held_out]]
        rounded = Expert(gate_up.decode(inputs.dtype), down.decode(inputs.dtype))
        found, wanted = (self._activation(inputs @ each.gate_up.T) @ each.down.T for each in (rounded, job.source))
        (error,) = self._output_errors([found], [wanted], [job.sample])
        return TunedExpert(gate_up, down, error, error)

    def _round_gate_up(
        self, jobs: Sequence[ExpertJob], damping: Damping = NO_DAMPING
    ) -> tuple[Rounding | FinalRounding, list[torch.Tensor]]:
        """Run LDLQ on gate+up. Also returns the source's activations, which later steps aim at."""
        hessians, output_hessians, intermediates = [], [], []
        for source, sample, *_ in jobs:
            inputs, root = self._inputs[sample.tokens], sample.token_weights.sqrt().to(self._inputs.dtype)
            gate_up = inputs @ source.gate_up.T
            intermediates.append(self._activation(gate_up))

            own = damped(gram(inputs.mul_(root)[sample.fit]), 0)
            prior_weight = (2 * inputs.shape[1] / sample.fitted) ** 0.5
            hessians.append(damped(own.add_(self._input_prior, alpha=prior_weight), _INPUT_DAMPING))

            # An error in gate or up passes the activation's slope, then down, then the layer's output Hessian.
            few = slice(0, min(sample.fitted, self._tuning.slope_tokens))
            slopes = self._activation.with_slopes(gate_up[few])[1].flatten(1) * root[few]
            onward = product(source.down, self._fast_output_hessian @ source.down)
            output_hessians.append(damped(gram(slopes).mul_(onward.repeat(2, 2)), _GATE_UP_OUTPUT_DAMPING))
        hessians = [with_extra_damping(each, damping.inputs) for each in hessians]
        output_hessians = [with_extra_damping(each, damping.outputs) for each in output_hessians]
        weights, schemes = [job.source.gate_up for job in jobs], [job.gate_up_scheme for job in jobs]
        return round_batch(weights, hessians, output_hessians, schemes, self._tuning, self._kernels), intermediates

    def _round_down(
        self,
        jobs: Sequence[ExpertJob],
        gate_up: Rounding | FinalRounding,
        intermediates: Sequence[torch.Tensor],
        damping: Damping = NO_DAMPING,
    ) -> Rounding | FinalRounding:
        weights, hessians, dtype = [], [], self._inputs.dtype
        for member, ((source, sample, *_), intermediate) in enumerate(zip(jobs, intermediates, strict=True)):
            root = sample.token_weights[sample.fit].sqrt().to(dtype)
            inputs = self._inputs[sample.tokens[sample.fit]]
            seen = self._activation(inputs @ gate_up.result(member).decode(dtype).T)
            lost = (intermediate[sample.fit] - seen).mul_(root)
            raw = gram(seen.mul_(root))
            hessian = damped(raw, 2 * (seen.shape[1] / sample.fitted) ** 0.5 + damping.inputs)
            # Down makes up for the part of gate+up's error that its own inputs predict: a ridge regression.
            regression = torch.cholesky_solve(product(seen, lost) / mean_diagonal(raw), torch.linalg.cholesky(hessian))
            down = source.down.float()
            weights.append(torch.addmm(down, down, regression.T))
            hessians.append(hessian)
        schemes, output_hessian = (
            [job.down_scheme for job in jobs],
            with_extra_damping(self._output_hessian, damping.outputs),
        )
        return round_batch(weights, hessians, [output_hessian], schemes, self._tuning, self._kernels)

    def _descend(
        self,
        jobs: Sequence[ExpertJob],
        gate_up: Rounding | FinalRounding,
        down: Rounding | FinalRounding,
        intermediates: Sequence[torch.Tensor],
    ) -> list[TunedExpert]:
        """Run sign descent. Each expert keeps the result only if its held-out tokens gain."""
        steps, samples = self._tuning.steps_on(self._inputs.device.type), [job.sample for job in jobs]
        if not (
            steps
            and isinstance(gate_up, Rounding)
            and isinstance(down, Rounding)
            and isinstance(down.quantizer, FusedQuantizer)
        ):
            return [self._judged(job, gate_up.result(n), down.result(n)) for n, job in enumerate(jobs)]
        batches = [sample.batches(steps, self._tuning.batch_tokens) for sample in samples]
        targets = list(map(_source_outputs, jobs, intermediates, batches))
        descent = SignSGD(gate_up, down, self._activation, self._fast_output_hessian, steps, self._kernels)
        before = self._held_out_errors(descent, samples, targets)
        for picks in zip(*batches, strict=True):
            tokens = torch.stack([sample.tokens[pick] for sample, pick in zip(samples, picks, strict=True)])
            descent.step(self._inputs[tokens], torch.stack([t[pick] for t, pick in zip(targets, picks, strict=True)]))
        after = self._held_out_errors(descent, samples, targets)

        tuned, descended = [], descent.roundings()
        for member, (start, end) in enumerate(zip(before, after, strict=True)):
            kept_gate_up, kept_down = descended if end < start else (gate_up, down)
            tuned.append(TunedExpert(kept_gate_up.result(member), kept_down.result(member), min(start, end), start))
        return tuned

    def _held_out_errors(
        self, descent: SignSGD, samples: Sequence[ExpertTokens], targets: Sequence[torch.Tensor]
    ) -> list[float]:
        outputs = [descent.output(n, self._inputs[sample.tokens[sample.held_out]]) for n, sample in enumerate(samples)]
        wanted = [target[sample.held_out] for sample, target in zip(samples, targets, strict=True)]
        return self._output_errors(outputs, wanted, samples)

    def _output_errors(
        self, outputs: Sequence[torch.Tensor], targets: Sequence[torch.Tensor], samples: Sequence[ExpertTokens]
    ) -> list[float]:
        """Relative squared errors under the layer's output Hessian, for the rows of each sample's held-out tokens."""
        sizes = []
        for output, target, sample in zip(outputs, targets, samples, strict=True):
            wanted = target.float()
            both = torch.stack([output - wanted, wanted])
            sizes.append(((both @ self._output_hessian) * both * sample.token_weights[sample.held_out]).sum((1, 2)))
        return [error / whole if whole else 0.0 for error, whole in torch.stack(sizes).tolist()]


def _source_outputs(job: ExpertJob, intermediate: torch.Tensor, batches: torch.Tensor) -> torch.Tensor:
    """Compute the source's output for the sample's tokens, only in the rows that will be read."""
    held_out = torch.arange(job.sample.fitted, len(intermediate), device=intermediate.device)
    needed = torch.cat([batches.unique(), held_out])
    return intermediate.new_empty(len(intermediate), len(job.source.down)).index_copy_(
        0, needed, intermediate[needed] @ job.source.down.T
    )
