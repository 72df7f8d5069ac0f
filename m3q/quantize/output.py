"""What every run that writes a checkpoint shares: the layout that it announces, its manifest, and publishing."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from m3q.checkpoint.card import Serving, is_own_plot, model_card
from m3q.checkpoint.checksums import InputFiles, cached_checksum
from m3q.checkpoint.ownership import is_as_written, may_be_edited, require_ancestors_spared, require_replaceable
from m3q.checkpoint.reader import CONFIG_FILE, INDEX_FILE
from m3q.checkpoint.side_files import SideFiles
from m3q.checkpoint.source import Source
from m3q.checkpoint.work import Identity, WorkFolder
from m3q.checkpoint.writer import Entry, Shard, index_of, shard_name
from m3q.configs.card import CARD_FILE, PLOT_FILE
from m3q.configs.manifest import MANIFEST_FILE, MEASUREMENT_FILE, PLAN_FILE, Manifest, library_versions
from m3q.configs.progress import Progress
from m3q.configs.stored import json_bytes
from m3q.errors import InputError
from m3q.formats.base import Scheme
from m3q.models.index import ModelIndex
from m3q.models.roles import Role
from m3q.models.tokenizer import tokenizer_overrides

Report = dict[str, Any]  # of one layer; docs/formats.md defines the fields


class Matrix(NamedTuple):
    """A matrix that the pipeline quantizes."""

    module: str  # its name in the output
    scheme: Scheme


@dataclass(frozen=True)
class OutputLayout:
    """An output's config, and every tensor's name, type and shape: enough to check it before it is written."""

    shards: list[Shard]
    config: dict[str, Any]
    left_out: dict[str, str]  # tensors of the source, with the reasons
    description: str
    notes: list[str] = field(default_factory=list)
    quantized: Mapping[Role, Matrix] = field(default_factory=dict)
    cache_scales: Mapping[int, Sequence[str]] = field(default_factory=dict)  # names by layer: the keys', the values'

    @cached_property
    def index(self) -> ModelIndex:
        return ModelIndex.of(self.config, {name: spec for shard in self.shards for name, spec in shard.specs.items()})


def shards_by_layer(entries: Iterable[tuple[int | None, str, Entry]], layers: int) -> list[Shard]:
    """Group `(layer, name, entry)` into a shard for each layer. The first holds what lies outside them."""
    grouped: dict[int | None, dict[str, Entry]] = defaultdict(dict)
    for layer, name, entry in entries:
        grouped[layer][name] = entry
    return [Shard(shard_name(place, layers + 1), grouped[layer]) for place, layer in enumerate((None, *range(layers)))]


@dataclass(frozen=True)
class Output:
    """A result in the making: what it is made from, and the folder where it is staged."""

    work: WorkFolder
    source: Source
    index: ModelIndex  # of the source
    side_files: SideFiles
    identity: Identity

    @classmethod
    def of(
        cls, work: WorkFolder, source: Source, index: ModelIndex, *, holder: Source, keeps_widths: bool = False
    ) -> "Output":
        """Note the inputs as they are now. `holder` supplies the side files, its plan only if the widths are kept."""
        for each in {source, holder}:
            require_ancestors_spared(work.output, each.folder)
        manifest, reserved = Manifest.of(holder.folder), [] if keeps_widths else [PLAN_FILE, MEASUREMENT_FILE]
        if manifest and (
            is_as_written(holder.folder, CARD_FILE, manifest) if manifest.checksums else manifest.conversion
        ):
            reserved.append(CARD_FILE)  # m3q's own card is replaced, and any other is kept
        side_files = SideFiles(holder.folder, reserved, tokenizer_overrides(holder))
        settings = {"source": source.fingerprint()}
        identity = Identity(settings, InputFiles(source.files()), None if holder.revision else side_files)
        return cls(work, source, index, side_files, identity)

    def with_settings(self, settings: Mapping[str, Any], serving: Mapping[str, Any] | None) -> "Output":
        identity = replace(self.identity, settings={**self.identity.settings, **settings}, serving=serving)
        return replace(self, identity=identity)

    def source_checksum(self) -> str:
        """The checksum of the source's weights, config and vocabulary. It waits until they are hashed."""
        return self.source.model_checksum(self.identity.inputs.checksums())

    def begin(self, own_files: Iterable[str]) -> None:
        """Start or resume. Side files are copied now, so that a fault in one shows before the long work."""
        self._require_as_written({}, shards=False)
        self.require_replaceable(own_files)
        self.work.begin(self.identity)
        self.work.stage_side_files(self.side_files.current())

    def require_replaceable(self, own_files: Iterable[str]) -> None:
        new = dict.fromkeys([CONFIG_FILE, INDEX_FILE, CARD_FILE, *own_files]) | self.side_files.current().checksums()
        require_replaceable(self.work.output, new)

    def confirm_source(self) -> None:
        """Keep the source's checksums, and hold its shards against its own manifest."""
        self._require_as_written(self.work.confirm_inputs(), shards=True)

    def _require_as_written(self, known: Mapping[str, str | None], *, shards: bool) -> None:
        """Refuse a source that m3q wrote and that has changed since: a new manifest must not vouch for damage."""
        manifest = Manifest.of(self.source.folder)
        for name, written in manifest.checksums.items() if manifest else ():
            path = self.source.folder / name
            is_checked = name.endswith(".safetensors") == shards and manifest and not may_be_edited(name, manifest)
            if is_checked and path.exists() and (known.get(name) or cached_checksum(path)) != written:
                raise InputError(
                    f"{path} is not what m3q wrote. Copy or make it again. If you changed it on purpose, "
                    f"delete {MANIFEST_FILE} there."
                )

    def complete(self, layout: OutputLayout, own_files: Mapping[str, bytes], reports: Sequence[Report]) -> Manifest:
        """Make the staged folder a checkpoint, with the side files as they are now. Returns its manifest so far."""
        self.confirm_source()
        work, side_files, shards = self.work, self.side_files.current(), [shard.name for shard in layout.shards]
        work.stage_side_files(side_files)
        written = {INDEX_FILE: json_bytes(index_of(work.staged, shards)), **own_files}
        for name, content in (written | {CONFIG_FILE: json_bytes(layout.config)}).items():
            work.stage(name, content)
        index = layout.index
        return Manifest(
            source=self._describe_source(),
            settings=dict(self.identity.settings),
            calibration=None,
            versions=library_versions(),
            expert_bits=index.expert_bits,
            stored_bits=index.stored_bits,
            total_bytes=index.total_bytes,
            layers={str(n): {**reports[n], **index.bit_widths(n)} for n in index.architecture.moe_layers},
            left_out=layout.left_out | side_files.left_out,
            files=list(work.keep_staged([*side_files.contents(), *shards, *written, CONFIG_FILE])),
            serving=dict(self.identity.serving) if self.identity.serving else None,
        )

    def publish(self, manifest: Manifest, serving: Serving, progress: Progress) -> Manifest:
        """Add the card and the checksums, and move everything into place. Returns the manifest as it is written."""
        self.work.stage(CARD_FILE, model_card(manifest, serving, self.side_files.folder / CARD_FILE).encode())
        checksums = self.work.keep_staged([*manifest.files, CARD_FILE])
        files = sorted([*checksums, MANIFEST_FILE])
        manifest = replace(manifest, files=files, checksums=checksums, input_checksum=self.identity.checksum())
        if is_own_plot(plot := self.work.output / PLOT_FILE):  # of the result that this one replaces
            plot.unlink()
        self.work.publish(manifest, progress)
        return manifest

    def _describe_source(self) -> dict[str, Any]:
        """docs/formats.md describes each field."""
        manifest = Manifest.of(self.source.folder)
        own_bits = self.index.expert_bits if self.index.is_coarse else None
        rounded_bits = (manifest and manifest.rounded_bits) or own_bits
        return {
            **self.source.describe(),
            "fingerprint": self.identity.settings["source"],
            "checksum": self.source_checksum(),
            "family": self.index.family.model_types[0],
            "total_bytes": self.index.total_bytes,
            "is_rounded": rounded_bits is not None,
            "rounded_bits": rounded_bits,
            "earlier_adapters": manifest.adapters if manifest else [],
        }
