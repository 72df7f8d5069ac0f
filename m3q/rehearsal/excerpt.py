"""A model's first layers, as a checkpoint of their own."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from m3q.checkpoint.disk import require_disk
from m3q.checkpoint.reader import CONFIG_FILE
from m3q.checkpoint.shards import Entry, shards_by_layer
from m3q.checkpoint.side_files import SideFiles
from m3q.checkpoint.writer import write_index
from m3q.configs.progress import Progress
from m3q.configs.stored import write_json
from m3q.models.model import Model


def write_excerpt(model: Model, side_files: SideFiles, layers: int, folder: Path, progress: Progress) -> int:
    """Tensors keep their names and formats, unless an adapter changes them. Returns their size."""
    entries: dict[int | None, dict[str, Entry]] = defaultdict(dict)
    entries[None] = {name: model.passenger_entry(name) for name in model.inventory.passengers}
    for role, stored in model.inventory.weights.items():
        if model.adapter and model.adapter.changes(role):
            entries[role.layer][stored.tensors.get("weight", f"{stored.module}.weight")] = model.unquantized(role)
        else:
            entries[role.layer] |= {
                name: Entry.copy_of(model.checkpoint.tensors[name]) for name in stored.tensors.values()
            }
    shards = list(shards_by_layer(entries, layers).items())
    size = sum(shard.nbytes for _, shard in shards)
    folder.mkdir(parents=True)
    require_disk([(folder, size)])
    for name, content in side_files.contents().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.read_bytes())
    for place in progress.track("Reading the first layers", range(len(shards)), len(shards)):
        model.expect([layer for layer, _ in shards[place : place + 2]], range(model.architecture.experts))
        shards[place][1].write(folder, {})
    write_index(folder, [shard.name for _, shard in shards])
    write_json(folder / CONFIG_FILE, _shortened(model.checkpoint.config, model.architecture.layers, layers))
    return size


def _shortened(config: Mapping[str, Any], whole: int, layers: int) -> dict[str, Any]:
    """Every list with an entry for each layer is cut."""
    found = dict(config)
    for key, value in config.items():
        if key in ("text_config", "sparse_attention_config") and isinstance(value, Mapping):
            found[key] = _shortened(value, whole, layers)
        elif isinstance(value, list) and len(value) == whole and not key.endswith("token_id"):
            found[key] = value[:layers]
    return found | ({"num_hidden_layers": layers} if "num_hidden_layers" in config else {})
