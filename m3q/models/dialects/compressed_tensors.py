"""`compressed-tensors`: groups of targets, each with a scheme."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from m3q.configs.patterns import pattern_finds
from m3q.configs.scheme import MXFP4, MXFP8, NVFP4, Number, Scheme
from m3q.formats import nvfp4
from m3q.formats.block_fp8 import BlockFp8
from m3q.formats.mxfp4 import Mxfp4
from m3q.formats.mxfp8 import Mxfp8
from m3q.formats.pack_quantized import PackQuantized
from m3q.models.dialects.reading import Rule, agreed
from m3q.models.roles import Kind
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


def write(survey: Survey, *, mxfp4_activations: bool = False) -> dict[str, Any]:
    """Targets are patterns, which vLLM's name mappers leave alone. What none of them matches is unquantized."""
    layers_of: dict[Method, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    prefix = survey.family.layers_prefix
    for module in served_modules(survey.family, survey.architecture):
        for role in module.members[:1] if module.is_routed else module.members:
            if (method := survey.method(role)) and method.scheme.number in _FORMATS and role.layer is not None:
                relative = survey.family.name_of(role).removeprefix(f"{prefix}.{role.layer}.")
                # vLLM's name for the block, and for an expert's projections, varies with the family and the release.
                pattern = r"\w+\.experts\.\d+\.\w+" if module.is_routed else re.escape(relative)
                layers_of[method][pattern].append(str(role.layer))

    groups = {}
    for number, (method, patterns) in enumerate(layers_of.items()):
        targets = [rf"re:^{re.escape(prefix)}\.({'|'.join(layers)})\.{rest}$" for rest, layers in patterns.items()]
        groups[f"group_{number}"] = {"targets": targets, **_group(method, mxfp4_activations)}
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
        self._targets = {
            target: _method_of(group, section.get("format", ""))
            for group in section["config_groups"].values()
            for target in group["targets"]
        }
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

    def _is_ignored(self, name: str) -> bool:
        return name in self._ignored_names or any(_matches(entry, name) for entry in self._ignored_patterns)

    def _target(self, name: str) -> Method | None:
        entry = name if name in self._targets else next((e for e in self._patterns if _matches(e, name)), "")
        return self._targets.get(entry)

    def _method(self, name: str, is_linear: bool) -> Method:
        if self._is_ignored(name):
            return PLAIN_METHOD
        return self._target(name) or self._targets.get(_EVERY_LINEAR if is_linear else "", PLAIN_METHOD)
