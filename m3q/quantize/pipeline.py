"""The pipeline behind `quantize` and the FP4 targets: measure sensitivity, lay out the result, quantize by layer.

Rank 0 runs `run`. Other ranks need no flags, data or output folder: they get the `Job`, and join in `_passes`.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn, Protocol

import torch

from m3q.configs.manifest import Manifest
from m3q.configs.measurement import Measurement
from m3q.configs.progress import QUIET, Progress
from m3q.distributed.group import ALONE, ProcessGroup, RankLost
from m3q.distributed.launch import follow_leader, process_group
from m3q.distributed.store import SharedStore
from m3q.models.arithmetic import onednn_products
from m3q.models.model import Model
from m3q.models.roles import Kind
from m3q.models.stream import StreamedModel
from m3q.quantize.job import Job
from m3q.quantize.layers import quantize_layers
from m3q.quantize.output import Output, OutputLayout, Report
from m3q.quantize.resources import require_room
from m3q.quantize.sensitivity import head_hessian, measure
from m3q.quantize.sensitivity_cache import SensitivityCache
from m3q.quantize.tables import quantize_tables

_MODULE = "m3q.quantize.pipeline"  # which each further rank runs

Costs = Measurement | None  # None unless the job measured them


class Target(Protocol):
    """What the pipeline makes of the source: `quantize`'s checkpoint, or an FP4 one. Only rank 0 has it."""

    @property
    def total_bytes(self) -> int:
        """The size of the result, from the headers alone."""

    @property
    def own_files(self) -> tuple[str, ...]:
        """The files that it may write beside the shards, the config and the card."""

    def provisional_layout(self, model: Model) -> OutputLayout:
        """Return a layout that is final outside the layers, but for packed tables. It may refuse the source."""

    def layout(self, model: Model, costs: Costs) -> OutputLayout:
        """Return the final layout."""

    def publish(self, layout: OutputLayout, costs: Costs, reports: list[Report]) -> Manifest: ...


def run(
    job: Job,
    target: Target,
    output: Output,
    ranks: ProcessGroup,
    overwrite: bool,
    progress: Progress,
    after_measuring: Callable[[], None] = lambda: None,
) -> Manifest:
    """Make the target on rank 0, or go on with it. `ranks` come from `leading`."""
    if finished := output.work.check_resume(output.identity, overwrite, progress):
        return finished
    require_room(job, target.total_bytes, output, progress)

    with _started(ranks, job) as ranks, job.streamed(ranks) as stream, output.identity.inputs.hashing_in_background():
        provisional, cache = target.provisional_layout(stream.model), SensitivityCache(job, output)
        output.begin(target.own_files)
        job.remember_windows(output.work)
        _check_what_passes_through(job, provisional, stream.model, output)
        cache.restore(progress)

        def lay_out(costs: Costs) -> OutputLayout:
            if len(job.measured_windows):  # the source has been read twice by now
                output.confirm_source()
                cache.keep(reserved_bytes=job.needs.disk(target.total_bytes, 0))
            after_measuring()
            layout = target.layout(stream.model, costs)
            if job.packs_tables and not output.work.has_shard(layout.shards[0]):
                stream.model.expect([None], experts=())
                tables = quantize_tables(job, stream.model, layout.quantized, head_hessian(output.work, job.device))
                output.work.stage_shard(layout.shards[0], tables)
            return layout

        layout, costs, reports = _passes(job, stream, SharedStore(output.work, stream.ranks), lay_out, progress)
    assert layout
    return target.publish(layout, costs, reports)


@onednn_products()
def _passes(
    job: Job, stream: StreamedModel, store: SharedStore, lay_out: Callable[[Costs], OutputLayout], progress: Progress
) -> tuple[OutputLayout | None, Costs, list[Report]]:
    """Measure and quantize, on every rank. Only rank 0 calls `lay_out`, and gets the layout."""
    job.require_one_source(stream.ranks)
    costs = None
    if len(windows := job.measured_windows):
        costs = measure(stream, windows, job.costed_scheme, job.dense_group_size, job.recipe.seed, store, progress)
    layout = lay_out(costs) if stream.ranks.is_leader else None
    return layout, costs, quantize_layers(job, stream, store, layout, progress)


def _check_what_passes_through(job: Job, provisional: OutputLayout, model: Model, output: Output) -> None:
    """Write the shard outside the layers first, so that a fault in it shows before the long work.

    If its tables wait for the measuring pass, it is only read.
    """
    shard = provisional.shards[0]
    if output.work.has_staged(shard.name) if job.packs_tables else output.work.has_shard(shard):
        return
    model.expect([None], experts=())
    for role in model.inventory.weights:
        # Short windows never run the indexer, so measuring would not find a NaN there.
        if role.kind is Kind.INDEXER or (job.packs_tables and role.layer is None):
            model.weight(role)
    if not job.packs_tables:
        output.work.stage_shard(shard, {})
        return
    for name in model.inventory.passthrough:
        model.passthrough_tensor(name)


@contextmanager
def leading() -> Iterator[ProcessGroup]:
    """Join the ranks that torchrun started, if it did, so that they learn of a refusal too."""
    with process_group((), _MODULE) as ranks:
        yield ranks
        _dismiss(ranks)


@contextmanager
def _started(ranks: ProcessGroup, job: Job) -> Iterator[ProcessGroup]:
    """Give all ranks the job. Those of `--devices` are started only now that there is work for them."""
    with ExitStack() as stack:
        own = stack.enter_context(process_group(job.recipe.devices, _MODULE)) if ranks is ALONE else ALONE
        (ranks := own if ranks is ALONE else ranks).broadcast_object(lambda: job)
        yield ranks
        _dismiss(own)


def _dismiss(ranks: ProcessGroup) -> None:
    with suppress(RankLost):  # the work is done
        ranks.broadcast_object(lambda: None)


def follow_torchrun(device_name: str) -> None:
    with process_group((), _MODULE) as ranks:
        _follow(ranks, device_name)


@torch.no_grad()
def _follow(ranks: ProcessGroup, device_name: str) -> None:
    ask: Callable[[], Job | None] = _rank_0_only
    while job := ranks.broadcast_object(ask):
        job = job.on_this_rank(device_name)
        with job.streamed(ranks) as stream:
            _passes(job, stream, SharedStore(None, stream.ranks), _rank_0_only, QUIET)


def _rank_0_only(*_: object) -> NoReturn:
    raise AssertionError("only rank 0 decides this")


if __name__ == "__main__":
    follow_leader(_follow)
