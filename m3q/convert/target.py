"""What a conversion asks of its target, and the two targets that change no value."""

from dataclasses import dataclass
from typing import Any, Protocol

from m3q.checkpoint.work import Identity, WorkFolder
from m3q.configs.conversion import Target
from m3q.configs.progress import Progress
from m3q.convert.copying import Twins, write_shards
from m3q.convert.decoded import draft_decoded
from m3q.convert.draft import Draft, Naming
from m3q.convert.native import draft_native


class TargetJob(Protocol):
    @property
    def keeps_codes(self) -> bool:
        """Whether the experts keep their values."""

    @property
    def settings(self) -> dict[str, Any]:
        """What decides the output's bytes, beyond the conversion's own settings."""

    def describe_calibration(self) -> dict[str, Any] | None: ...

    def require_feasible(self, work: WorkFolder, run: Identity) -> None:
        """Before any weight is fetched."""

    def draft(self, naming: Naming) -> Draft: ...

    def write(
        self, naming: Naming, draft: Draft, twins: Twins, work: WorkFolder, progress: Progress
    ) -> list[dict[str, Any]]:
        """`twins` are the source's shards that may be linked. Returns the tuner's report for each layer, if it ran."""


@dataclass(frozen=True)
class LosslessJob:
    target: Target
    keeps_codes = True

    @property
    def settings(self) -> dict[str, Any]:
        return {}

    def describe_calibration(self) -> None:
        return None

    def require_feasible(self, work: WorkFolder, run: Identity) -> None:
        """It needs only disk, and the draft tells how much."""

    def draft(self, naming: Naming) -> Draft:
        return draft_decoded(naming) if self.target is Target.BF16 else draft_native(naming)

    def write(
        self, naming: Naming, draft: Draft, twins: Twins, work: WorkFolder, progress: Progress
    ) -> list[dict[str, Any]]:
        write_shards(draft.shards, twins, work, progress)
        return []
