"""Hold `quantization_config` against the tensors: each module must get the method that its tensors need."""

from collections import defaultdict
from dataclasses import replace

from m3q.configs.quantization import AUTO_ROUND, AWQ_PACKING, MIXED
from m3q.convert.verify.findings import CONVERT, Findings
from m3q.errors import with_count
from m3q.formats.base import WHOLE_ROW
from m3q.formats.table import PLAIN
from m3q.models.dialects.auto_round import BACKEND_KEY, AutoRoundReading, GptqReading
from m3q.models.dialects.awq import AwqReading
from m3q.models.dialects.reading import Reading
from m3q.models.dialects.table import reading_of, refusing_malformed
from m3q.models.index import PLAIN_METHOD, Method, ModelIndex, quantization_section, split_name
from m3q.models.roles import Kind, Role
from m3q.models.served import ServedModule, embedding_module, served_modules


def check_declaration(index: ModelIndex, findings: Findings) -> None:
    section, modules = quantization_section(index.config), served_modules(index.family, index.architecture)
    method = section.get("quant_method")
    with_plugin = method in (AUTO_ROUND, MIXED) and section.get("packing_format") != AWQ_PACKING
    modules += [embedding_module(index.family)] if with_plugin else []
    _check_fused_groups(index, modules, with_plugin, findings)
    with refusing_malformed(CONVERT):
        reading = reading_of(section)
        # With no list, vLLM tells from the headers which GPTQ or AWQ linears are packed.
        finds_plain = isinstance(reading, GptqReading | AwqReading) and not reading.listed
        _check_methods(index, modules, reading, finds_plain, findings)
        if not finds_plain:
            _check_tower(index, reading, findings)
        _check_rules(index, modules, reading, findings)
        if isinstance(reading, GptqReading):
            _check_listed_experts(index, modules, reading, findings)

    if with_plugin and isinstance(reading, AutoRoundReading):
        findings.plugin_reason = why_mixed(index, modules)
        if method == MIXED:
            findings.plugin_reason = findings.plugin_reason or f"only the plugin knows the name {MIXED}"
        elif BACKEND_KEY in section:
            findings.plugin_reason = findings.plugin_reason or f"{BACKEND_KEY} in config.json asks for it"
        elif any(module.is_routed and index.method(module.members[0]) != reading.default for module in modules):
            findings.plugin_reason = (
                findings.plugin_reason or "stock vLLM gives every layer's experts the default width"
            )
        if method == AUTO_ROUND and findings.plugin_reason and BACKEND_KEY not in section:
            findings.warnings.append(f"Without m3q's plugin, vLLM misreads this and may not say so. {CONVERT}")
    if "moe_quant_algo" in section:
        findings.warnings.append(
            "This needs vLLM 0.35, as earlier ones ignore moe_quant_algo. For those, convert it with --target nvfp4."
        )


def why_mixed(index: ModelIndex, modules: list[ServedModule]) -> str | None:
    """Why no format of stock vLLM can describe these tensors, if none can."""
    mixed = [module for module in modules if len(set(index.fused_methods(module.members).values())) > 1]
    if routed := next((module for module in mixed if module.is_routed), None):
        return f"the experts of layer {routed.members[0].layer} differ in width, and vLLM alone allows one a layer"
    schemes = {stored.scheme for stored in index.inventory.weights.values()}
    if own := next((scheme for scheme in schemes if not scheme.format.stock_scheme(scheme)), None):
        return f"vLLM alone does not know the format {own.format.name}"
    if tables := " and ".join(f"the {role.kind}" for role in index.packed_tables):
        return f"vLLM alone needs {tables} unquantized"
    if mixed:
        return (
            "q, k and v are packed beside an unquantized indexer, and vLLM alone reads them as one matrix "
            "(quantize with --dense-bits 16 to avoid that)"
        )
    return None


def _name(index: ModelIndex, role: Role) -> str:
    stored = index.stored(role)
    return stored.module if stored else index.family.name_of(role)


def _check_fused_groups(index: ModelIndex, modules: list[ServedModule], with_plugin: bool, findings: Findings) -> None:
    for group in (group for module in modules for group in module.groups(with_plugin)):
        examples = {method: role for role, method in index.fused_methods(group).items()}
        if len(examples) > 1:
            first, second, *_ = (f"{_name(index, role)} is {method}" for method, role in examples.items())
            findings.problems.append(f"{first} and {second}, but vLLM multiplies by them as one and cannot mix these.")


def _check_methods(
    index: ModelIndex, modules: list[ServedModule], reading: Reading, finds_plain: bool, findings: Findings
) -> None:
    wrong: dict[tuple[Method, Method], list[str]] = defaultdict(list)
    for module in modules:
        names = [_name(index, role) for role in module.members]
        with findings.catching():
            for role, name, built in zip(module.members, names, reading.methods(module, names), strict=True):
                stored = index.method(role) or built  # a missing one has been reported
                if finds_plain and stored == PLAIN_METHOD and not module.is_routed:
                    continue
                if built.scheme.group_size in (WHOLE_ROW, None) and (weight := index.stored(role)):  # one group a row
                    built = built._replace(scheme=replace(built.scheme, group_size=weight.shape[-1]))
                if built not in (stored, stored._replace(has_input_scale=False)):  # a spare input scale does no harm
                    wrong[stored, built].append(name)
    for (stored, built), names in wrong.items():
        unreached = "no entry of config.json reaches it, or one leaves it out"
        effect = unreached if built == PLAIN_METHOD else f"config.json makes it {built}"
        findings.problems.append(f"{with_count(names)} is stored as {stored}, but {effect}. {CONVERT}")


def _check_listed_experts(
    index: ModelIndex, modules: list[ServedModule], reading: GptqReading, findings: Findings
) -> None:
    """Warn if the packed modules list some experts but not these: from 0.35, vLLM builds them unquantized."""
    listed = reading.listed or [stored.module for stored in index.experts if stored.scheme != PLAIN]
    blocks = {name.partition(".experts.")[0] + ".experts" if ".experts." in name else name for name in listed}
    blocks = {name for name in blocks if name.rpartition(".")[2] == "experts"}
    packed = (m.prefix for m in modules if m.is_routed and index.method(m.members[0]) != PLAIN_METHOD)
    missed = [prefix for prefix in packed if not any(f".{prefix}".endswith(f".{block}") for block in blocks)]
    if blocks and missed:
        findings.warnings.append(
            f"This needs vLLM 0.33, as later ones miss {with_count(missed)} among the packed modules. {CONVERT}"
        )


def _check_tower(index: ModelIndex, reading: Reading, findings: Findings) -> None:
    """Check the vision tower's linears, and some families' routers: vLLM asks the config about them too."""
    linears = (
        split_name(official)[0] for official, name in index.vision_tensors.items() if len(index.specs[name].shape) == 2
    )
    modules = [ServedModule(name, (Role(Kind.VISION, name),), (name,)) for name in linears]
    for layer in index.architecture.moe_layers if index.family.serving.asks_about_routers else ():
        name = index.family.name_of(role := Role(Kind.ROUTER, "weight", layer))
        modules.append(ServedModule(name, (role,), (name,)))
    if packed := [module.prefix for module in modules if reading.methods(module, [module.prefix]) != [PLAIN_METHOD]]:
        findings.problems.append(
            f"{with_count(packed)} is unquantized, but config.json does not leave it out. {CONVERT}"
        )


def _check_rules(index: ModelIndex, modules: list[ServedModule], reading: Reading, findings: Findings) -> None:
    # vLLM's names come first: they are few, and most patterns match one.
    names = dict.fromkeys(name for module in modules for name in (module.prefix, *module.asked))
    for tensor in index.specs:
        name = split_name(tensor)[0]
        while name and name not in names:
            names[name], name = None, name.rpartition(".")[0]
        names.setdefault(name.rpartition(".")[0])
    for rule in reading.rules():
        found = any(map(rule.matches, names)) if rule.matches else rule.text in names
        # Exporters list what they left alone, such as lm_head, whether or not the model has it.
        if not found and (rule.quantizes or ("layers" in rule.text and not rule.matches)):
            findings.problems.append(
                f"config.json has an entry for {rule.text:.200}, which matches no module. {CONVERT}"
            )
