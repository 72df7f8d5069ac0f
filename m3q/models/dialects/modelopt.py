"""`modelopt`: one algorithm with exclusions, or an algorithm for each module. MiniMax's `mxfp8` is read alike."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from m3q import __version__
from m3q.configs.scheme import MXFP8, NVFP4, PLAIN
from m3q.formats import nvfp4
from m3q.formats.mxfp8 import Mxfp8
from m3q.models.dialects.reading import Rule, agreed
from m3q.models.roles import Kind, Role
from m3q.models.served import ServedModule, served_modules
from m3q.models.survey import PLAIN_METHOD, Method, Survey

NAME = "modelopt"
_MIXED = "MIXED_PRECISION"
_METHODS = {
    "NVFP4": Method(nvfp4.MODELOPT.name, NVFP4, has_input_scale=True),
    "W4A16_NVFP4": Method(nvfp4.MODELOPT.name, NVFP4),
    "MXFP8": Method(Mxfp8.name, MXFP8),
}
_ALGORITHMS = {method: algorithm for algorithm, method in _METHODS.items()}


def write(survey: Survey) -> dict[str, Any]:
    family, layers, excluded = survey.family, {}, [survey.family.name_of(Role(Kind.HEAD))]
    for module in served_modules(family, survey.architecture):
        for role in module.members:
            if (method := survey.method(role)) in _ALGORITHMS:
                entry = {"quant_algo": _ALGORITHMS[method], "group_size": method.scheme.group_size}
                layers[family.name_of(role)] = entry
                if module.is_routed and not family.name_of(role).startswith(module.prefix):
                    layers[module.prefix] = entry  # vLLM would otherwise find no entry, and build them unquantized
            elif role.layer is not None:
                excluded.append(family.name_of(role))
    excluded += [stored.module for role, stored in survey.inventory.weights.items() if _is_router(role)]
    if family.vision and survey.vision_tensors:
        excluded += sorted({name.partition(".")[0] for name in survey.vision_tensors})

    section = {"quant_method": NAME, "producer": {"name": "m3q", "version": __version__}, "ignore": excluded}
    algorithms = {entry["quant_algo"] for entry in layers.values()}
    if len(algorithms) == 1:
        return section | next(iter(layers.values()))
    return section | {"quant_algo": _MIXED, "quantized_layers": layers}


def _is_router(role: Role) -> bool:
    return role.kind is Kind.ROUTER and role.part == "weight"


def side_file(section: Mapping[str, Any]) -> dict[str, Any]:
    """The same in ModelOpt's own file, which TensorRT-LLM and SGLang read."""
    if "quantization" in section:
        return dict(section)
    shared = {key: section[key] for key in ("quant_algo", "group_size", "quantized_layers") if key in section}
    has_fp8_cache = section.get("kv_cache_scheme")
    quantization = {
        "group_size": NVFP4.group_size,
        **shared,
        "kv_cache_quant_algo": "FP8" if has_fp8_cache else section.get("kv_cache_quant_algo"),
        "exclude_modules": section.get("ignore", section.get("exclude_modules", [])),
    }
    return {"producer": section.get("producer"), "quant_method": NAME, "quantization": quantization}


def _excludes(entry: str, name: str) -> bool:
    return entry.rstrip("*") in name or ("*" in entry and fnmatchcase(name, entry))


class ModelOptReading:
    def __init__(self, section: Mapping[str, Any]) -> None:
        section = section.get("quantization", section)
        keys = ("ignore", "exclude_modules", "ignored_layers")
        self._excluded: list[str] = next((section[key] for key in keys if key in section), [])
        self._algorithm = section.get("quant_algo", "MXFP8").upper()
        groups = section.get("config_groups") or {}
        if self._algorithm == "NVFP4" and groups and not any(g.get("input_activations") for g in groups.values()):
            self._algorithm = "W4A16_NVFP4"
        self._layers = {name: entry["quant_algo"] for name, entry in section.get("quantized_layers", {}).items()}
        # vLLM gives all of a layer's experts the algorithm of the first entry under their prefix.
        self._experts = {
            name.partition(".experts")[0]: self._layers[name] for name in reversed(self._layers) if ".experts" in name
        }
        self._has_nvfp4_experts = section.get("moe_quant_algo") == "NVFP4"  # M3.1-Flash

    def methods(self, module: ServedModule, names: list[str]) -> list[Method]:
        if any(_excludes(entry, module.prefix) for entry in self._excluded):
            return agreed(module, [PLAIN_METHOD])
        if not module.is_routed:
            whole = self._layers.get(module.prefix)
            return agreed(module, (self._method(name, whole or self._layers.get(name)) for name in module.asked))
        if self._has_nvfp4_experts:
            return agreed(module, [Method(nvfp4.COMPRESSED_TENSORS.name, NVFP4, has_input_scale=True)])
        return agreed(module, [self._method(module.prefix, self._experts.get(module.prefix.removesuffix(".experts")))])

    def rules(self) -> Iterable[Rule]:
        yield from (Rule(name, quantizes=True) for name in self._layers)
        yield from (Rule(entry, False, partial(_excludes, entry) if "*" in entry else None) for entry in self._excluded)

    def _method(self, name: str, own_algorithm: str | None) -> Method:
        algorithm = own_algorithm if self._algorithm == _MIXED else self._algorithm
        if algorithm is None or name in self._excluded:
            return PLAIN_METHOD
        return _METHODS.get(algorithm.upper(), Method(f"{algorithm}, which m3q does not read", PLAIN))
