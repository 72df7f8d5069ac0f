"""A recipe made definite for one source and machine. It needs no weights, so it can refuse before they come."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from m3q.checkpoint.range_cache import open_within
from m3q.checkpoint.source import Source
from m3q.checkpoint.work import WorkFolder
from m3q.checkpoint.writer import shard_name
from m3q.configs.progress import Progress
from m3q.configs.recipe import PRESETS, Effort, Engine, Preset, TuningRecipe
from m3q.configs.units import user_path
from m3q.data import CalibrationSet, load_calibration
from m3q.distributed.group import ProcessGroup
from m3q.errors import InputError
from m3q.formats.base import Scheme
from m3q.models.adapter import Adapter
from m3q.models.architecture import Architecture
from m3q.models.model import Model
from m3q.models.stream import StreamedModel
from m3q.models.tokenizer import load_tokenizer
from m3q.quantize.cache_scales import lacks_cache_scales, scaled_layers
from m3q.quantize.device import choose_device, limited_memory, named_device, require_visible, tuning_dtype
from m3q.quantize.needs import Needs, stream_names
from m3q.quantize.output import Output

_WINDOWS = "calibration.json"


@dataclass(frozen=True, kw_only=True)
class Job:
    """The source, recipe and calibration of a run: what rank 0 broadcasts to the others."""

    recipe: TuningRecipe
    effort: Effort
    device: torch.device
    source: Source
    fingerprint: str
    architecture: Architecture
    calibration: CalibrationSet | None
    are_windows_pinned: bool = False  # by an unfinished run of a release that drew other windows from these files
    engine: Engine = Engine.M3Q
    costed_scheme: Scheme | None = None  # the format and group size for which to predict each expert's costs
    dense_group_size: int | None = None  # with it, the costs of dense matrices are predicted too
    chooses_widths: bool = False
    packs_tables: bool = False  # whether the head or the embedding may be quantized
    measures_input_scales: bool = False
    rounds_routers: bool = False
    calibrates_cache: bool = True  # if there is calibration data

    @classmethod
    def prepare(
        cls,
        output: Output,
        recipe: TuningRecipe,
        progress: Progress,
        drawn: CalibrationSet | None = None,
        **demands: Any,
    ) -> "Job":
        """Choose the device, and load the windows unless they are `drawn`. `demands` are fields from `engine` on."""
        source, index, work = output.source, output.index, output.work
        if not index.architecture.moe_layers:
            raise InputError("config.json describes no layer with experts, so there is nothing to quantize.")
        if source.adapter:
            Adapter.open(source.adapter, index.family, index.architecture, index.inventory, index.specs)
        for name in recipe.devices:
            require_visible(name)
        device = choose_device(recipe.own_device, work.earlier_settings().get("device"), progress)
        job = cls(
            recipe=recipe,
            effort=recipe.effort or (Effort.STANDARD if device.type == "cuda" else Effort.FAST),
            device=device,
            source=source,
            fingerprint=output.identity.settings["source"],
            architecture=index.architecture,
            calibration=None,
            **demands,
        )
        progress.say(f"{index.family.title} from {source.name}, on {device}, at effort {job.effort}.")
        if job.streams or recipe.calib:
            job = job._resumed(output, progress) or replace(job, calibration=drawn or job._load_calibration(progress))
            return job._with_cache_as_begun(output)
        if recipe.samples or recipe.seq_len:
            progress.say("Plain rounding reads no data unless --calib is given, so --samples and --seq-len do nothing.")
        return job

    @property
    def preset(self) -> Preset:
        return PRESETS[self.effort]

    @property
    def windows(self) -> torch.Tensor:
        return torch.from_numpy(self.calibration.windows) if self.calibration else torch.empty(0, 0)

    @property
    def measured_windows(self) -> torch.Tensor:
        """m3q's tuner needs the measuring pass even with no widths to choose, for its output Hessians."""
        tunes_itself = self.preset.tuning is not None and self.engine is Engine.M3Q
        return self.windows[: self.preset.measured_windows if tunes_itself or self.chooses_widths else 0]

    @property
    def cache_layers(self) -> tuple[int, ...]:
        """The layers that get scales for an FP8 KV cache."""
        return scaled_layers(self.architecture) if self.calibrates_cache and self.calibration else ()

    @property
    def streams(self) -> tuple[str, ...]:
        is_watched = self.measures_input_scales or self.rounds_routers or bool(self.cache_layers)
        return stream_names(self.preset, self.engine, is_watched)

    @property
    def needs(self) -> Needs:
        itemsize = self.dtype.itemsize
        factor = self.costed_scheme.format.batch_factor if self.costed_scheme else 1
        streams, tokens = len(self.streams), self.windows.numel()
        return Needs(self.architecture, self.preset, self.engine, streams, tokens, itemsize, factor)

    @property
    def settings(self) -> dict[str, Any]:
        """Return the settings that decide the output's bytes, as far as the job knows them."""
        return {
            "calibration": self.calibration and self.calibration.digest,
            "effort": self.effort.value,
            "engine": self.engine.value,
            "device": self.device.type,
            "seed": self.recipe.seed,
        }

    def on_this_rank(self, device_name: str) -> "Job":
        source, device = self.source.on_this_machine(), named_device(device_name)
        if source.fingerprint() != self.fingerprint:
            raise InputError(f"{source.name} differs from rank 0's. Give every machine the same files.")
        if device.type != self.device.type:
            raise InputError(f"It runs on {device}, and rank 0 on {self.device}. Give all ranks one kind.")
        return replace(self, source=source, device=device)

    @property
    def dtype(self) -> torch.dtype:
        return tuning_dtype(self.device, self.architecture.hidden_size)

    def require_one_source(self, ranks: ProcessGroup) -> None:
        """Each machine reads its own copy, and the fingerprint sees only a sample of its bytes."""
        if ranks.world_size == ranks.local_world_size:
            return
        found = ranks.all_gather_object(self.source.file_checksums())
        for rank, own in enumerate(found):
            if name := next((name for name in {**own, **found[0]} if own.get(name) != found[0].get(name)), None):
                raise InputError(
                    f"Rank {rank}'s {name} in {self.source.name} is not rank 0's. Give every machine the same files."
                )

    @contextmanager
    def streamed(self, ranks: ProcessGroup) -> Iterator[StreamedModel]:
        """Open the source, within `--max-memory` and `--max-disk`."""
        max_disk = self.recipe.max_disk
        ranks = replace(ranks.on(self.device), has_fixed_shares=max_disk is not None)
        capacity = max_disk and max_disk // ranks.local_world_size
        with limited_memory(self.device, self.recipe.max_memory), open_within(self.source, capacity) as checkpoint:
            model = Model.of(checkpoint, self.source.adapter)
            yield StreamedModel(model, self.windows.shape[1], self.device, self.dtype, ranks)

    def remember_windows(self, work: WorkFolder) -> None:
        """The hub may answer differently next time, and a resumed run must not depend on that."""
        if data := self.calibration:
            record = {"asked": self._asked, "is_pinned": self.are_windows_pinned, **asdict(data)}
            work.save_record(_WINDOWS, record | {"windows": data.windows.tolist()})

    @property
    def _asked(self) -> list[Any]:
        source, recipe = self.source, self.recipe
        return [
            source.name,
            source.revision,
            list(recipe.calib),
            recipe.samples,
            recipe.seq_len,
            recipe.seed,
            self.effort,
        ]

    def _resumed(self, output: Output, progress: Progress) -> "Job | None":
        """Take up the windows of an unfinished run in this folder, if it is this run as far as is known yet."""
        work = output.work
        earlier = work.load_record(_WINDOWS) if work.has(_WINDOWS) else {}
        if earlier.get("asked") != self._asked or not work.agrees_with(output.identity):
            return None
        # Files are read again, so that a change to one is noticed. Version 1 of the record, which has no `is_pinned`,
        # drew other windows from the same files, so there only their times can tell.
        is_pinned, files = earlier.get("is_pinned", True), [user_path(name) for name in self.recipe.calib]
        if files and all(path.exists() for path in files):
            is_newer = max(path.stat().st_mtime for path in files) > (work.folder / _WINDOWS).stat().st_mtime
            if is_newer or not is_pinned:
                return None
        progress.say("Calibration: using the windows that this run started with.")
        windows, sources = np.array(earlier["windows"], dtype=np.int64), tuple(earlier["sources"])
        data = CalibrationSet(
            windows, earlier["digest"], sources, earlier["counts"], earlier.get("source_fingerprint", {})
        )
        return replace(self, calibration=data, are_windows_pinned=is_pinned)

    def _with_cache_as_begun(self, output: Output) -> "Job":
        """An unfinished run whose layers have no scales for the cache goes on without any, and so keeps its layers."""
        if self.cache_layers and output.work.can_resume(output.with_settings(self.settings, None).identity):
            first = output.work.staged / shard_name(1 + self.cache_layers[0], 1 + self.architecture.layers)
            return replace(self, calibrates_cache=not lacks_cache_scales(first))
        return self

    def _load_calibration(self, progress: Progress) -> CalibrationSet:
        return load_calibration(
            self.recipe.calib,
            load_tokenizer=lambda: load_tokenizer(self.source),
            vocab_size=self.architecture.vocab_size,
            samples=self.recipe.samples,
            seq_len=self.recipe.seq_len,
            default_samples=self.preset.samples,
            default_seq_len=self.preset.seq_len,
            seed=self.recipe.seed,
            say=progress.say,
        )
