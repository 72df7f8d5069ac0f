"""`compressed-tensors`: groups of targets, each with a scheme."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from m3q.configs.patterns import pattern_finds
from m3q.errors import InputError
from m3q.formats.base import STATIC_SCALE, Activations
from m3q.formats.table import PLAIN, compressed_tensors_scheme, input_format, static_input_format
from m3q.models.dialects.reading import Rule, agreed
from m3q.models.index import PLAIN_METHOD, Method, ModelIndex, StoredWeight
from m3q.models.roles import Kind, Role
from m3q.models.served import ServedModule, served_modules

NAME = "compressed-tensors"
_EVERY_LINEAR = "Linear"
# What a section says of modules and their formats. All else in it is a setting.
MODULE_KEYS = frozenset({"format", "config_groups", "ignore", "quantization_status"})
_BYTE_FORMATS = ("float-quantized", "int-quantized", "naive-quantized")
# The type, and the strategies of weights and inputs, with which vLLM runs experts in those.
_BYTE_EXPERTS = {
    ("float", "tensor", "tensor"),
    ("float", "channel", "token"),
    ("float", "block", "group"),
    ("float", "block", "token"),
    ("int", "channel", "token"),
    ("int", "group", "token"),
}
# Only Marlin runs packed experts with one scale a row. It takes these widths, symmetric or not.
_PACKED_BY_ROW = {(4, True), (4, False), (8, True)}


def write(
    index: ModelIndex, *, rounds_inputs: bool = False, kept: Mapping[Role, Mapping[str, Any]] | None = None
) -> dict[str, Any]:
    """Targets are patterns, which vLLM's name mappers leave alone. What none of them matches is unquantized.

    `kept` has the settings of matrices whose groups were declared before, under other names.
    """
    layers_of: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    prefix = index.family.layers_prefix
    for module in served_modules(index.family, index.architecture):
        methods = index.fused_methods(module.members)
        for role in module.members[:1] if module.is_routed else module.members:
            if (
                (method := methods.get(role))
                and method.scheme.format.compressed_tensors_name
                and role.layer is not None
            ):
                relative = index.family.name_of(role).removeprefix(f"{prefix}.{role.layer}.")
                # vLLM's name for the block, and for an expert's projections, varies with the family and the release.
                pattern = r"\w+\.experts\.\d+\.\w+" if module.is_routed else re.escape(relative)
                group = {**_group(method, rounds_inputs), **(kept or {}).get(role, {})}
                layers_of[json.dumps(group)][pattern].append(str(role.layer))
                if module.is_asked_fused and role == module.members[0]:
                    fused = re.escape(module.prefix.removeprefix(f"{prefix}.{role.layer}."))
                    layers_of[json.dumps(group)][fused].append(str(role.layer))

    groups = {}
    for number, (settings, patterns) in enumerate(layers_of.items()):
        targets = [rf"re:^{re.escape(prefix)}\.({'|'.join(layers)})\.{rest}$" for rest, layers in patterns.items()]
        groups[f"group_{number}"] = {"targets": targets, **json.loads(settings)}
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": NAME,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [],
    }


def _group(method: Method, rounds_inputs: bool) -> dict[str, Any]:
    format, inputs = method.scheme.format, None
    weights = format.compressed_tensors_arguments(method.scheme)
    if format.input_scale_suffix:
        inputs = weights | {"dynamic": "local"} if method.has_input_scale else None
    elif method.has_input_scale:
        inputs = {"num_bits": 8, "type": weights["type"], "symmetric": True, "dynamic": False, "strategy": "tensor"}
    elif format.always_rounds_inputs or (rounds_inputs and not format.is_weight_only):
        inputs = weights | {"dynamic": True}
    return {"format": format.compressed_tensors_name, "weights": weights, "input_activations": inputs}


def matches(entry: str, name: str) -> bool:
    return pattern_finds(entry[3:], name, anchored=True) if entry.startswith("re:") else entry == name


def method_of(group: Mapping[str, Any], default_format: str = "") -> Method:
    if not group.get("weights"):  # it rounds only the cache, or what a transform feeds it
        return PLAIN_METHOD
    name, inputs = group.get("format") or default_format, group.get("input_activations")
    if not (scheme := compressed_tensors_scheme(name, group["weights"])):
        return Method(PLAIN, unread=f"{name}, in a variant that m3q does not read")
    return Method(scheme, bool(inputs and (scheme.format.input_scale_suffix or not inputs.get("dynamic"))))


def activations_of(stored: StoredWeight, inputs: Mapping[str, Any] | None) -> Activations | None:
    """How a server rounds the inputs of a matrix whose group has these `input_activations`."""
    format = stored.format
    if format.always_rounds_inputs:
        return Activations(format)
    if not inputs:
        return None
    if format.input_scale_suffix:
        return Activations(format, format.input_scale_suffix)
    kind, bits, strategy = inputs.get("type", "int"), inputs["num_bits"], inputs.get("strategy")
    if inputs.get("symmetric", True):
        size = None if strategy == "token" else inputs.get("group_size") or 0
        if inputs.get("dynamic") and size != 0 and (found := input_format(kind, bits, size)):
            return Activations(found)
        if not inputs.get("dynamic") and strategy == "tensor" and (found := static_input_format(kind, bits)):
            return Activations(found, STATIC_SCALE)
    raise InputError(
        f"config.json rounds the inputs of {stored.module} in a way that m3q does not follow ({inputs!r:.200}). "
        "Score it with --backend vllm or --url, on tasks other than kl."
    )


def _require_expert_kernel(module: ServedModule, group: Mapping[str, Any], default_format: str) -> None:
    """Refuse experts that vLLM has no method for."""
    name, weights, inputs = group.get("format") or default_format, group.get("weights"), group.get("input_activations")
    if not weights:
        return
    kind, strategy, bits = weights.get("type", "int"), weights.get("strategy"), weights["num_bits"]
    by = (inputs or {}).get("strategy")
    if name in _BYTE_FORMATS:
        is_run = (inputs or {}).get("type", "int") == kind and (kind, strategy, by) in _BYTE_EXPERTS
        is_run &= (kind, strategy, bits) != ("int", "group", 8)
    else:
        is_run = strategy != "channel" or (bits, weights.get("symmetric", True)) in _PACKED_BY_ROW
    if not is_run:
        rounded = f"{inputs.get('type', 'int')} inputs scaled by {by}" if inputs else "unrounded inputs"
        raise InputError(
            f"config.json gives {module.prefix} {bits}-bit {name} weights scaled by {strategy} and {rounded}, and vLLM "
            "has no such kernel for experts. Decode it with `m3q convert --target bf16`."
        )


class CompressedTensorsReading:
    def __init__(self, section: Mapping[str, Any]) -> None:
        self._ignored: list[str] = section.get("ignore") or []
        groups = (section.get("config_groups") or {}).values()  # there are none if only the cache is quantized
        self._groups = {target: group for group in groups for target in group["targets"]}
        self._format: str = section.get("format", "")
        self._targets = {target: method_of(group, self._format) for target, group in self._groups.items()}
        self._patterns = [entry for entry in self._targets if entry.startswith("re:")]
        self._ignored_names = set(self._ignored)
        self._ignored_patterns = [entry for entry in self._ignored if entry.startswith("re:")]

    def methods(self, module: ServedModule, names: list[str]) -> list[Method]:
        if not module.is_routed and (whole := self._target(module.prefix)) and not self._is_ignored(module.asked[0]):
            return agreed(module, [whole])
        asked = module.asked
        if module.is_routed and not any(matches(pattern, asked[0]) for pattern in self._patterns):
            asked = asked[:3]  # a list of names can hold only the checkpoint's own
        if module.is_routed and not self._is_ignored(asked[0]):
            group = self._groups.get(self._entry(asked[0]) or _EVERY_LINEAR, {})
            _require_expert_kernel(module, group, self._format)
        return agreed(module, (self._method(name, is_linear=module.members[0].kind is not Kind.HEAD) for name in asked))

    def rules(self) -> Iterable[Rule]:
        for entries, quantizes in ((self._targets, True), (self._ignored, False)):
            for entry in entries:
                if entry.startswith("re:"):
                    yield Rule(entry, quantizes, partial(matches, entry))
                elif "." in entry:  # the others name classes
                    yield Rule(entry, quantizes)

    def settings(self, stored: StoredWeight, names: Sequence[str]) -> dict[str, Any] | None:
        """Return the settings of a matrix's group: one that names it, or else the first in its format."""
        kind = stored.format.compressed_tensors_name, stored.scheme.bits
        fitting = [
            target
            for target, method in self._targets.items()
            if (method.scheme.format.compressed_tensors_name, method.scheme.bits) == kind
        ]
        naming = (target for name in names for target in fitting if matches(target, name))
        target = next(naming, _EVERY_LINEAR if _EVERY_LINEAR in fitting else next(iter(fitting), None))
        if target is None:
            return None
        group = {"input_activations": None, **self._groups[target]}
        return {key: value for key, value in group.items() if key not in ("targets", "format", "weights")}

    def activations(self, stored: StoredWeight, names: Sequence[str]) -> Activations | None:
        return activations_of(stored, (self.settings(stored, names) or {}).get("input_activations"))

    def _is_ignored(self, name: str) -> bool:
        return name in self._ignored_names or any(matches(entry, name) for entry in self._ignored_patterns)

    def _entry(self, name: str) -> str:
        return name if name in self._targets else next((e for e in self._patterns if matches(e, name)), "")

    def _target(self, name: str) -> Method | None:
        return self._targets.get(self._entry(name))

    def _method(self, name: str, is_linear: bool) -> Method:
        if self._is_ignored(name):
            return PLAIN_METHOD
        return self._target(name) or self._targets.get(_EVERY_LINEAR if is_linear else "", PLAIN_METHOD)
