"""`compressed-tensors`: groups of targets, each with a scheme."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from m3q.configs.patterns import pattern_finds
from m3q.configs.scheme import MXFP4, MXFP8, NVFP4, Number, Scheme
from m3q.errors import InputError
from m3q.formats import nvfp4
from m3q.formats.block_fp8 import BlockFp8
from m3q.formats.mxfp4 import Mxfp4
from m3q.formats.mxfp8 import Mxfp8
from m3q.formats.pack_quantized import PackQuantized
from m3q.formats.spec import Activations
from m3q.models.dialects.reading import Rule, agreed
from m3q.models.inventory import StoredWeight
from m3q.models.roles import Kind, Role
from m3q.models.served import ServedModule, served_modules
from m3q.models.survey import PLAIN_METHOD, Method, Survey

NAME = "compressed-tensors"
_FORMATS = {
    Number.INTEGER: "pack-quantized",
    Number.NVFP4: "nvfp4-pack-quantized",
    Number.MXFP4: "mxfp4-pack-quantized",
    Number.MXFP8: "mxfp8-quantized",
}
STORAGES = {
    Number.INTEGER: PackQuantized.name,
    Number.NVFP4: nvfp4.COMPRESSED_TENSORS.name,
    Number.MXFP4: Mxfp4.name,
    Number.MXFP8: Mxfp8.name,
}
_EVERY_LINEAR = "Linear"
# What a section says of modules and their formats. All else in it is a setting.
MODULE_KEYS = frozenset({"format", "config_groups", "ignore", "quantization_status"})


def write(
    survey: Survey, *, mxfp4_activations: bool = False, kept: Mapping[Role, Mapping[str, Any]] | None = None
) -> dict[str, Any]:
    """Targets are patterns, which vLLM's name mappers leave alone. What none of them matches is unquantized.

    `kept` has the settings of matrices whose groups were declared before, under other names.
    """
    layers_of: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    prefix = survey.family.layers_prefix
    for module in served_modules(survey.family, survey.architecture):
        for role in module.members[:1] if module.is_routed else module.members:
            if (method := survey.method(role)) and method.scheme.number in _FORMATS and role.layer is not None:
                relative = survey.family.name_of(role).removeprefix(f"{prefix}.{role.layer}.")
                # vLLM's name for the block, and for an expert's projections, varies with the family and the release.
                pattern = r"\w+\.experts\.\d+\.\w+" if module.is_routed else re.escape(relative)
                group = {**_group(method, mxfp4_activations), **(kept or {}).get(role, {})}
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


def _group(method: Method, mxfp4_activations: bool) -> dict[str, Any]:
    scheme, inputs = method.scheme, None
    weights = {"num_bits": scheme.bits, "type": "float", "symmetric": True, "dynamic": False}
    weights |= {"strategy": "group", "group_size": scheme.group_size}
    if scheme.number is Number.INTEGER:
        weights["type"] = "int"
    elif scheme == NVFP4:
        weights |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
        inputs = weights | {"dynamic": "local"} if method.has_input_scale else None
    else:
        weights["scale_dtype"] = "torch.uint8"
        inputs = weights | {"dynamic": True} if scheme == MXFP8 or mxfp4_activations else None
    return {"format": _FORMATS[scheme.number], "weights": weights, "input_activations": inputs}


def _matches(entry: str, name: str) -> bool:
    return pattern_finds(entry[3:], name, anchored=True) if entry.startswith("re:") else entry == name


def _method_of(group: Mapping[str, Any], default_format: str) -> Method:
    weights, declared_format = group["weights"], group.get("format") or default_format
    bits, group_size = weights["num_bits"], weights.get("group_size")
    if weights.get("strategy") == "block" and bits == 8:
        return Method(BlockFp8.name, Scheme(8, weights["block_structure"][1], Number.BLOCK_FP8))
    floats = (scheme for scheme in (NVFP4, MXFP4, MXFP8) if (scheme.bits, scheme.group_size) == (bits, group_size))
    scheme = Scheme(bits, group_size) if weights.get("type", "int") == "int" else next(floats, None)
    is_known = (
        scheme is not None
        and weights.get("symmetric", True)
        and weights.get("actorder") in (None, False, "weight", "static")
    )
    if scheme is None or not is_known or _FORMATS[scheme.number] != declared_format:
        return Method(f"{declared_format}, in a variant that m3q does not read", Scheme(bits, group_size))
    return Method(STORAGES[scheme.number], scheme, scheme == NVFP4 and bool(group.get("input_activations")))


class CompressedTensorsReading:
    def __init__(self, section: Mapping[str, Any]) -> None:
        self._ignored: list[str] = section.get("ignore") or []
        groups = (section.get("config_groups") or {}).values()  # there are none if only the cache is quantized
        self._groups = {target: group for group in groups for target in group["targets"]}
        self._targets = {target: _method_of(group, section.get("format", "")) for target, group in self._groups.items()}
        self._patterns = [entry for entry in self._targets if entry.startswith("re:")]
        self._ignored_names = set(self._ignored)
        self._ignored_patterns = [entry for entry in self._ignored if entry.startswith("re:")]

    def methods(self, module: ServedModule, names: list[str]) -> list[Method]:
        if not module.is_routed and (whole := self._target(module.prefix)) and not self._is_ignored(module.asked[0]):
            return agreed(module, [whole])
        asked = module.asked
        if module.is_routed and not any(_matches(pattern, asked[0]) for pattern in self._patterns):
            asked = asked[:3]  # a list of names can hold only the checkpoint's own
        return agreed(module, (self._method(name, is_linear=module.members[0].kind is not Kind.HEAD) for name in asked))

    def rules(self) -> Iterable[Rule]:
        for entries, quantizes in ((self._targets, True), (self._ignored, False)):
            for entry in entries:
                if entry.startswith("re:"):
                    yield Rule(entry, quantizes, partial(_matches, entry))
                elif "." in entry:  # the others name classes
                    yield Rule(entry, quantizes)

    def settings(self, stored: StoredWeight, names: Sequence[str]) -> dict[str, Any] | None:
        """Of the group that describes a matrix: one that names it, or else the first in its format."""
        fitting = [
            target
            for target, method in self._targets.items()
            if (method.storage, method.scheme.bits) == (stored.storage.name, stored.scheme.bits)
        ]
        naming = (target for name in names for target in fitting if _matches(target, name))
        target = next(naming, _EVERY_LINEAR if _EVERY_LINEAR in fitting else next(iter(fitting), None))
        if target is None:
            return None
        group = {"input_activations": None, **self._groups[target]}
        return {key: value for key, value in group.items() if key not in ("targets", "format", "weights")}

    def activations(self, stored: StoredWeight, names: Sequence[str]) -> Activations | None:
        storage = stored.storage
        if isinstance(storage, Mxfp8):  # vLLM has only W8A8 for it
            return Activations(storage)
        inputs = (self.settings(stored, names) or {}).get("input_activations")
        if not inputs:
            return None
        if isinstance(storage, nvfp4.Nvfp4):
            return Activations(storage, storage.input_scale)
        is_dynamic = inputs.get("dynamic") and inputs.get("symmetric", True)
        size = "token" if inputs.get("strategy") == "token" else inputs.get("group_size")
        match (inputs.get("type"), inputs["num_bits"], size) if is_dynamic else None:
            case "float", 4, 32:
                return Activations(Mxfp4())
            case "float", 8, 32:
                return Activations(Mxfp8())
            case "float", 8, "token":
                return Activations(BlockFp8(1, stored.shape[-1]))
            case "float", 8, int(columns) if columns > 0:
                return Activations(BlockFp8(1, columns))
            case "int", 8, "token":
                return Activations(PackQuantized())
        raise InputError(
            f"config.json rounds the inputs of {stored.module} in a way that m3q does not follow ({inputs!r:.200}). "
            "Score it with --backend vllm or --url, on tasks other than kl."
        )

    def _is_ignored(self, name: str) -> bool:
        return name in self._ignored_names or any(_matches(entry, name) for entry in self._ignored_patterns)

    def _target(self, name: str) -> Method | None:
        entry = name if name in self._targets else next((e for e in self._patterns if _matches(e, name)), "")
        return self._targets.get(entry)

    def _method(self, name: str, is_linear: bool) -> Method:
        if self._is_ignored(name):
            return PLAIN_METHOD
        return self._target(name) or self._targets.get(_EVERY_LINEAR if is_linear else "", PLAIN_METHOD)
