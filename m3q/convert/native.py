"""`--target vllm-native`: the same values, under the names and in a format that vLLM reads."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from m3q.checkpoint.writer import Entry, Shard, shard_name
from m3q.configs.quantization import MIXED, with_quantization
from m3q.convert.naming import Naming
from m3q.convert.repack import copied, kept_scales, recoded
from m3q.convert.verify.declaration import check_declaration, why_mixed
from m3q.convert.verify.findings import Findings
from m3q.errors import with_count
from m3q.formats.base import Scheme
from m3q.formats.kv_cache import CACHE_SUFFIXES, FP8_CACHE
from m3q.formats.table import INPUT_SUFFIXES, PLAIN, plugin_formats
from m3q.models.dialects import auto_round, compressed_tensors, fp8, modelopt, quark
from m3q.models.dialects.compressed_tensors import CompressedTensorsReading
from m3q.models.dialects.quark import QuarkReading
from m3q.models.dialects.reading import CACHE_KEYS, cache_scheme
from m3q.models.dialects.table import refusing_malformed
from m3q.models.index import ModelIndex, StoredWeight, is_stack, members_of, split_name
from m3q.models.model import Model
from m3q.models.roles import Role
from m3q.models.served import embedding_module, served_modules
from m3q.quantize.output import OutputLayout

_RESTORE = "Restore the checkpoint's own."
_READINGS_WITH_GROUPS: dict[Any, type[CompressedTensorsReading | QuarkReading]] = {
    compressed_tensors.NAME: CompressedTensorsReading,
    quark.NAME: QuarkReading,
}


def native_layout(naming: Naming, for_fp8_cache: bool = False) -> OutputLayout:
    model, schemes, dropped = naming.model, _fusable_schemes(naming), []
    shards = _shards(naming, schemes)
    index = OutputLayout(shards, naming.config(model.quantization), {}, "").index
    stock = _stock_schemes(model)
    if not schemes and (not stock or _fits(index, model.quantization)):
        quantization, why = _unpacked_declaration(index, model)
    elif schemes and (reason := why_mixed(index, served_modules(index.family, index.architecture))):
        cache = {key: value for key, value in model.quantization.items() if key in CACHE_KEYS and value}
        quantization, why = auto_round.write(index) | cache, f"{MIXED}, which needs m3q's vLLM plugin: {reason}"
    else:
        shards = _shards(naming, stock | {role: it.format.stock_scheme(it) or it for role, it in schemes.items()})
        quantization = _as_compressed_tensors(OutputLayout(shards, dict(index.config), {}, "").index, model)
        why = "compressed-tensors, which vLLM serves with no plugin: each layer's experts have one width"
        # This dialect loads a cache's scales whatever its type, and FlashInfer would multiply a BF16 cache by them.
        undeclared = [] if cache_scheme(quantization) else model.inventory.cache_scales
        if undeclared and for_fp8_cache:
            quantization["kv_cache_scheme"] = FP8_CACHE
        elif dropped := undeclared:
            shards = list(map(_without_cache_scales, shards))

    widened = [model.module_name(role) for role, scheme in schemes.items() if scheme != model.stored(role).scheme]
    notes = (
        [f"{with_count(widened)} takes more bytes for the same values, to match what vLLM fuses it with."]
        if widened
        else []
    )
    weights = map(model.stored, schemes)
    unread = [name for it in weights for suffix, name in it.activation_scales.items() if suffix not in kept_scales(it)]
    return OutputLayout(shards, naming.config(quantization), naming.left_out(unread + dropped), why, notes)


def _without_cache_scales(shard: Shard) -> Shard:
    kept = {name: entry for name, entry in shard.entries.items() if split_name(name)[1] not in CACHE_SUFFIXES}
    return replace(shard, entries=kept)


def _fusable_schemes(naming: Naming) -> dict[Role, Scheme]:
    """For each matrix in a format of the plugin's, the smallest scheme that holds it and all that it is fused with."""
    model, own, schemes = naming.model, plugin_formats().values(), dict[Role, Scheme]()
    for module in [*served_modules(naming.family, model.architecture), embedding_module(naming.family)]:
        for group in module.groups(with_plugin=True):
            if packed := {role: stored.scheme for role in group if (stored := model.stored(role)).format in own}:
                first, *_ = found = list(packed.values())
                common = first.format.common_scheme(found) if {it.format for it in found} == {first.format} else None
                schemes |= dict.fromkeys(packed, common) if common else packed
    return schemes


def _stock_schemes(model: Model) -> dict[Role, Scheme]:
    """For each matrix that compressed-tensors stores in another way than its source, that scheme."""
    schemes = {role: model.stored(role).scheme for role in model.architecture.shapes()}
    return {role: stock for role, it in schemes.items() if (stock := it.format.stock_scheme(it)) and stock != it}


def _fits(index: ModelIndex, section: Mapping[str, Any]) -> bool:
    findings = Findings()
    with findings.catching():
        check_declaration(replace(index, config=with_quantization(index.config, section)), findings)
    return not findings.problems


def _shards(naming: Naming, schemes: dict[Role, Scheme]) -> list[Shard]:
    """One for each of the source's, so that a shard in which nothing changes can be linked."""
    model, family = naming.model, naming.family
    entries: dict[Path, dict[str, Entry]] = defaultdict(dict)
    for official, name in naming.passthrough.items():
        entries[model.checkpoint.tensors[name].shard][official] = model.passthrough_entry(name)
    for holder, stored in model.inventory.weights.items():
        stays_stacked = is_stack(holder) and family.stacks_experts
        for role in [holder] if stays_stacked else members_of(holder, model.architecture.experts):
            parts = recoded(model, role, schemes[role]) if role in schemes else copied(model, role)
            for suffix, entry in parts.items():
                origin = {**stored.tensors, **stored.activation_scales}.get(suffix) or stored.tensors[
                    stored.format.suffixes[0]
                ]
                name = family.tensor_name(role, suffix)
                if suffix in stored.activation_scales and not origin.startswith(f"{stored.module}."):
                    # It belongs to the attention, and vLLM would not find all such scales under a projection.
                    name = f"{family.name_of(role).rpartition('.')[0]}.{origin.rpartition('self_attn.')[2]}"
                entries[model.checkpoint.tensors[origin].shard][name] = entry
    return [Shard(shard_name(place, len(entries)), entries[path]) for place, path in enumerate(sorted(entries))]


def _unpacked_declaration(index: ModelIndex, model: Model) -> tuple[dict[str, Any] | None, str]:
    """The section nearest to the source's own that fits the tensors under their new names."""
    is_plain = all(stored.scheme == PLAIN for stored in index.inventory.weights.values())
    if is_plain and not cache_scheme(model.quantization):
        return None, "unquantized, as the source is, which vLLM serves with no plugin"
    for section in _sections(index, model):
        if _fits(index, section):
            break
    return section, f"{section.get('quant_method')}, in the source's number formats, which vLLM serves with no plugin"


def _sections(index: ModelIndex, model: Model) -> Iterator[dict[str, Any]]:
    """Propose `quantization_config`s with all of the source's settings. If none fits, the last is reported on."""
    own, weights = dict(model.quantization), index.inventory.weights.values()
    yield own
    if any(fp8.NAME in stored.format.dialects for stored in weights):  # its section names no module
        return
    if own.get("quant_method") == "mxfp8":  # no other dialect has M3.1-Flash's scale for each token
        yield own | {"ignored_layers": modelopt.unquantized_modules(index)}
    is_modelopt = any(stored.format.dialects == (modelopt.NAME,) for stored in weights)
    yield _as_modelopt(index, model) if is_modelopt else _as_compressed_tensors(index, model)


def _as_modelopt(index: ModelIndex, model: Model) -> dict[str, Any]:
    own, exact_inputs, settings = model.quantization, set(), {}
    if own.get("quant_method") == modelopt.NAME:
        with refusing_malformed(_RESTORE):
            reading = modelopt.ModelOptReading(own)
            exact_inputs = {
                role for role, stored, names in _quantized(index, model) if not reading.activations(stored, names)
            }
            settings = _without({**own, **own.get("quantization", {})}, {*modelopt.MODULE_KEYS, "quantization"})
    cache = {"kv_cache_quant_algo": algorithm} if (algorithm := modelopt.cache_algorithm(own)) else {}
    return settings | modelopt.write(index, exact_inputs) | cache


def _as_compressed_tensors(index: ModelIndex, model: Model) -> dict[str, Any]:
    own, kept, settings = model.quantization, {}, {}
    if (method := own.get("quant_method")) in _READINGS_WITH_GROUPS:
        with refusing_malformed(_RESTORE):
            reading = _READINGS_WITH_GROUPS[method](own)
            for role, stored, names in _quantized(index, model):
                lacks_scale = stored.format.input_scale_suffix and not INPUT_SUFFIXES & stored.activation_scales.keys()
                if not lacks_scale and role.expert in (None, 0):  # a layer's first expert speaks for them all
                    kept[role] = reading.settings(stored, names) or {}
        settings = _without(own, compressed_tensors.MODULE_KEYS) if method == compressed_tensors.NAME else {}
    cache = {"kv_cache_scheme": scheme} if (scheme := cache_scheme(own)) else {}
    return settings | compressed_tensors.write(index, kept=kept) | cache


def _quantized(index: ModelIndex, model: Model) -> Iterator[tuple[Role, StoredWeight, tuple[str, str]]]:
    """The source's quantized matrices, with the names that its config may have for them."""
    for role in index.architecture.shapes():
        if (stored := model.stored(role)).scheme != PLAIN:
            yield role, stored, model.names(role)


def _without(section: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if key not in keys}
