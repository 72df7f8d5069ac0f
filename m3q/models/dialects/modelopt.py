"""`modelopt`: one algorithm with exclusions, or an algorithm for each module. MiniMax's `mxfp8` is read alike."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from m3q import __version__
from m3q.formats.base import STATIC_SCALE, Activations
from m3q.formats.table import FORMATS, PLAIN, format_named
from m3q.models.dialects.reading import Rule, agreed, cache_scheme
from m3q.models.index import PLAIN_METHOD, Method, ModelIndex, StoredWeight
from m3q.models.roles import Kind, Role
from m3q.models.served import ServedModule, served_modules

NAME = "modelopt"
_MIXED = "MIXED_PRECISION"
# What a section says of modules and their formats. All else in it is a setting.
MODULE_KEYS = frozenset(
    {"quant_algo", "group_size", "quantized_layers", "config_groups", "ignore", "exclude_modules", "ignored_layers"}
)
_METHODS = {
    algorithm: Method(format.scheme(), has_input_scale)
    for format in FORMATS
    for algorithm, has_input_scale in format.modelopt_algorithms.items()
}
_ALGORITHMS = {method: algorithm for algorithm, method in _METHODS.items()}


def write(index: ModelIndex, exact_inputs: Collection[Role] = ()) -> dict[str, Any]:
    """Build the config. `exact_inputs` are NVFP4 matrices that are to be W4A16 even if they have an input scale."""
    family, layers = index.family, {}
    for module in served_modules(family, index.architecture):
        for role in module.members:
            if (method := index.method(role)) and method in _ALGORITHMS:
                algorithm = _ALGORITHMS[method._replace(has_input_scale=False) if role in exact_inputs else method]
                entry = {"quant_algo": algorithm, "group_size": method.scheme.group_size}
                layers[family.name_of(role)] = entry
                if module.is_asked_fused or (module.is_routed and not family.name_of(role).startswith(module.prefix)):
                    layers[module.prefix] = entry  # vLLM would otherwise find no entry, and build them unquantized

    producer = {"name": "m3q", "version": __version__}
    section = {"quant_method": NAME, "producer": producer, "ignore": unquantized_modules(index)}
    algorithms = {entry["quant_algo"] for entry in layers.values()}
    if len(algorithms) == 1:
        return section | next(iter(layers.values()))
    return section | {"quant_algo": _MIXED, "quantized_layers": layers}


def unquantized_modules(index: ModelIndex) -> list[str]:
    """List the plain modules that vLLM would take for quantized unless the config excluded them."""
    family = index.family
    modules = served_modules(family, index.architecture)
    roles = (role for module in modules for role in module.members)
    names = [family.name_of(Role(Kind.HEAD))]
    names += [family.name_of(role) for role in roles if role.layer is not None and index.method(role) == PLAIN_METHOD]
    names += [each.prefix for each in modules if each.is_asked_fused and index.method(each.members[0]) == PLAIN_METHOD]
    routers = (role for role in index.inventory.weights if role.kind is Kind.ROUTER and role.part == "weight")
    names += [index.inventory.weights[role].module for role in routers]
    return names + sorted({name.partition(".")[0] for name in index.vision_tensors})


def cache_algorithm(section: Mapping[str, Any]) -> str | None:
    """ModelOpt's name for the cache's format, from a section in any dialect."""
    if named := section.get("quantization", section).get("kv_cache_quant_algo"):
        return str(named)
    if not (scheme := cache_scheme(section)):
        return None
    return "NVFP4" if scheme["num_bits"] == 4 else "INT8" if scheme["type"] == "int" else "FP8"


def side_file(section: Mapping[str, Any], earlier: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The same in ModelOpt's own file, which TensorRT-LLM and SGLang read.

    `earlier` is the source's file, whose settings are kept where the section has none.
    """
    if "quantization" in section:
        return dict(section)
    before = (earlier or {}).get("quantization")
    kept = {key: value for key, value in before.items() if key not in MODULE_KEYS} if isinstance(before, dict) else {}
    shared = {key: section[key] for key in ("quant_algo", "group_size", "quantized_layers") if key in section}
    quantization = {
        "group_size": _METHODS["NVFP4"].scheme.group_size,
        **kept,
        **shared,
        "kv_cache_quant_algo": cache_algorithm(section) or kept.get("kv_cache_quant_algo"),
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
        self._algorithm: str = section.get("quant_algo", "MXFP8").upper()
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
            return agreed(module, [Method(format_named("nvfp4", "compressed-tensors").scheme(), has_input_scale=True)])
        return agreed(module, [self._method(module.prefix, self._experts.get(module.prefix.removesuffix(".experts")))])

    def rules(self) -> Iterable[Rule]:
        yield from (Rule(name, quantizes=True) for name in self._layers)
        yield from (Rule(entry, False, partial(_excludes, entry) if "*" in entry else None) for entry in self._excluded)

    def activations(self, stored: StoredWeight, names: Sequence[str]) -> Activations | None:
        format = stored.format
        if not format.input_scale_suffix and any(format.modelopt_algorithms.values()):
            return Activations(format, STATIC_SCALE)
        if not format.input_scale_suffix:
            return Activations(format) if format.always_rounds_inputs else None
        if self._has_nvfp4_experts:  # vLLM scales each token itself, and ignores the stored placeholders
            return Activations(format)
        algorithm: str | None = self._algorithm
        if algorithm == _MIXED:
            listed = (self._layers.get(name) or self._experts.get(name.partition(".experts")[0]) for name in names)
            algorithm = next(filter(None, listed), None)
        is_rounded = (
            algorithm.upper() == "NVFP4" if algorithm else format.input_scale_suffix in stored.activation_scales
        )
        return Activations(format, format.input_scale_suffix) if is_rounded else None

    def _method(self, name: str, own_algorithm: str | None) -> Method:
        algorithm = own_algorithm if self._algorithm == _MIXED else self._algorithm
        if algorithm is None or name in self._excluded:
            return PLAIN_METHOD
        return _METHODS.get(algorithm.upper(), Method(PLAIN, unread=f"{algorithm}, which m3q does not read"))
