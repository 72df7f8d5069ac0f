"""What the plugin knows of the model that it loads: its modules, and the scheme of each matrix."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import xxhash

from m3q.checkpoint.reader import Checkpoint
from m3q.checkpoint.source import Source
from m3q.configs.budget import Budget
from m3q.configs.plan import Plan
from m3q.configs.quantization import AUTO_ROUND, MIXED
from m3q.errors import InputError
from m3q.formats.base import DTYPES, Format, Scheme, Shape, TensorSpec
from m3q.formats.table import INT, PLAIN, format_named, formats_for, plugin_formats
from m3q.models.architecture import Architecture
from m3q.models.dialects.auto_round import DeclaredSchemes
from m3q.models.families.base import Family
from m3q.models.families.table import FAMILIES, served_family
from m3q.models.index import ModelIndex, quantization_section
from m3q.models.roles import TABLE_KINDS, Kind, Role
from m3q.models.served import ServedModule, naming_faults, served_modules
from m3q.models.sizes import planned_scheme
from m3q.quantize.budget import Problem

SETTINGS_KEY = "m3q"  # in vLLM's --additional-config
_SETTINGS: dict[str, Any] = {"bits": (int, float), "plan": str, "dense_bits": int, "group_size": int}
_ROUNDED_ON_LOAD = (None, "fp8", "mxfp8")


def convert_advice(checkpoint: str = "CKPT") -> str:
    return f"Run `m3q convert {shlex.quote(checkpoint)} --target vllm-native`, and serve its output."


def claims(section: Mapping[str, Any], model_type: str | None) -> bool:
    """Whether an `auto-round` checkpoint is the plugin's: of a known family, and with entries for single experts."""
    if not any(model_type in family.model_types for family in FAMILIES):
        return False
    declared = DeclaredSchemes(section)
    routed = {scheme for key, scheme in declared.entries.items() if ".experts." in key.replace("\\", "")}
    is_readable = section.get("sym", True) and "gptq" in section.get("packing_format", "gptq")
    # One that stock vLLM would misread is claimed even if the plugin can only refuse it.
    return bool(routed - {declared.default} or (routed and is_readable))


@dataclass(frozen=True)
class ServedMatrix:
    name: str
    shape: Shape
    scheme: Scheme


@dataclass(frozen=True)
class ServedModel:
    architecture: Architecture
    modules: Mapping[str, ServedModule]  # by vLLM's prefix
    matrices: Mapping[Role, ServedMatrix]
    vocabulary: Mapping[Kind, ServedMatrix]  # the head and the embedding, if they are packed
    source_formats: tuple[Format, ...]  # none, unless the matrices are rounded as they load
    is_fp8: bool

    @classmethod
    def of(cls, config: Mapping[str, Any], settings: Mapping[str, Any] | None = None) -> "ServedModel":
        family, section = served_family(config), quantization_section(config)
        architecture, formats, method = family.architecture(config), formats_for(section), section.get("quant_method")
        is_packed = method in (AUTO_ROUND, MIXED) and "bits" in section
        if is_packed and settings:
            raise InputError(
                "This checkpoint is quantized already, and rounding twice adds the errors up. Give no width."
            )
        if not is_packed and (method not in _ROUNDED_ON_LOAD or "moe_quant_algo" in section):
            raise InputError(f"m3q rounds only unquantized and FP8 checkpoints on load. Drop --quantization {MIXED}.")
        scheme_of = _declared(section, family) if is_packed else partial(planned_scheme, plan_from(settings, config))
        modules, shapes = served_modules(family, architecture), architecture.shapes()

        def matrix(role: Role) -> ServedMatrix:
            return _checked(ServedMatrix(family.name_of(role), shapes[role], scheme_of(role)), role.kind)

        roles = (role for module in modules for role in module.members if role.kind not in TABLE_KINDS)
        matrices = {role: matrix(role) for role in roles}
        tables = {kind: matrix(Role(kind)) for kind in sorted(TABLE_KINDS) if Role(kind) in shapes}
        vocabulary = {kind: table for kind, table in tables.items() if table.scheme != PLAIN}
        by_prefix = {module.prefix: module for module in modules if module.members[0] in matrices}
        originals = () if is_packed else tuple(each for each in formats if not each.is_coarse)
        return cls(architecture, by_prefix, matrices, vocabulary, originals, not is_packed and bool(method))

    @cached_property
    def dtypes(self) -> dict[str, torch.dtype]:
        """By suffix, the types that packed matrices are stored in."""
        found: dict[str, torch.dtype] = {}
        for matrix in {each.scheme: each for each in (*self.matrices.values(), *self.vocabulary.values())}.values():
            if matrix.scheme != PLAIN:
                found |= {suffix: DTYPES[spec.dtype] for suffix, spec in matrix.scheme.layout(matrix.shape).items()}
        return found

    @property
    def fingerprint(self) -> str:
        """A digest of every matrix's scheme."""
        matrices = (*self.matrices.values(), *self.vocabulary.values())
        return xxhash.xxh3_64_hexdigest("\n".join(f"{each.name} {each.scheme}" for each in matrices).encode())


def _declared(section: Mapping[str, Any], family: Family) -> Callable[[Role], Scheme]:
    if not section.get("sym", True):
        raise InputError("The checkpoint has asymmetric zero points, which m3q does not serve. Quantize symmetrically.")
    declared = DeclaredSchemes(section)
    for key, scheme in declared.entries.items():
        if (
            scheme != PLAIN
            and (role := family.role_of(key))
            and role.kind is Kind.EXPERT
            and role.expert is not None
            and key != family.name_of(role)
        ):
            raise InputError(f"config.json names {key}, and vLLM reads {family.name_of(role)}. {convert_advice()}")
    return lambda role: declared.scheme_of(family.name_of(role))


def plan_from(settings: Mapping[str, Any] | None, config: Mapping[str, Any]) -> Plan:
    """Make the plan for rounding on load. The settings mean what `m3q quantize`'s flags of the same names do."""
    is_known = isinstance(settings, Mapping) and all(isinstance(v, _SETTINGS.get(k, ())) for k, v in settings.items())
    if not settings or not is_known:
        raise InputError(
            f'To round on load, give --additional-config \'{{"{SETTINGS_KEY}": {{"bits": 3.2}}}}\', or use '
            f"`m3q serve --bits`. The keys are {', '.join(_SETTINGS)}."
        )
    budget = Budget(**{**settings, "plan": Path(settings["plan"]).expanduser() if "plan" in settings else None})
    problem = Problem.of(config, budget)
    if format_named(problem.format).shared_suffixes:
        raise InputError(
            f"m3q cannot round to {problem.format} on load: gate and up arrive apart, and it rounds them together. "
            "Run `m3q quantize --effort rtn` with this plan, and serve its output."
        )
    return problem.plan()


def _checked(matrix: ServedMatrix, kind: Kind) -> ServedMatrix:
    """Refuse a scheme that the plugin does not serve, and spell out a group size of -1, which is a whole row."""
    (rows, columns), scheme, format = matrix.shape, matrix.scheme, matrix.scheme.format
    if scheme == PLAIN:
        return matrix
    if format.key not in plugin_formats():
        raise InputError(f"config.json declares {matrix.name} to m3q's plugin as {scheme}. {convert_advice()}")
    if kind in TABLE_KINDS and format != INT:
        raise InputError(f"{matrix.name} is {scheme}, and m3q serves it only in integers. Quantize it again.")
    bit_widths = INT.dense_bit_widths if format == INT and kind is not Kind.EXPERT else format.bit_widths
    if scheme.bits not in bit_widths:
        widths = ", ".join(map(str, bit_widths))
        raise InputError(f"{matrix.name} has {scheme.bits} bits, and {format.name} has {widths}. Quantize it again.")
    scheme = replace(scheme, group_size=columns) if scheme.group_size == -1 else scheme
    if format.group_size is None and (scheme.group_size <= 0 or scheme.group_size % 32):
        raise InputError(f"{matrix.name} is {scheme}. Quantize it with a group size that is a multiple of 32.")
    height, width = format.block(scheme)
    if (rows % height and kind not in TABLE_KINDS) or columns % width:
        raise InputError(
            f"{matrix.name} is {rows} × {columns}, and {scheme} needs multiples of {height} × {width}. "
            "Quantize it with another group size or format."
        )
    return replace(matrix, scheme=scheme)


def check_if_present(name: str, revision: str | None, config: Mapping[str, Any]) -> bool:
    """Check the shards' headers. Returns False if they are not here, as for a hub id at first, or a bucket."""
    source = Source(name, Path(name)) if Path(name).is_dir() else Source.cached(name, revision)
    if not source or not source.is_complete() or not any(source.folder.glob("*.safetensors")):
        return False
    servable_index(name, config, Checkpoint.open(source.folder).specs)
    return True


def servable_index(name: str, config: Mapping[str, Any], specs: Mapping[str, TensorSpec]) -> ModelIndex:
    index = ModelIndex.of(config, specs)
    if faults := naming_faults(index.family, index.inventory.require_sound()):
        raise InputError(f"{faults[0]} {convert_advice(name)}")
    return index
