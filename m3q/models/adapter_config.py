"""What PEFT's adapter_config.json says about how an adapter is merged."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from m3q.configs.patterns import pattern_finds
from m3q.configs.stored import read_json
from m3q.errors import InputError

# The other ways to start, such as PiSSA, change the base weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_NOT_MERGEABLE = ("alora_invocation_tokens", "layer_replication", "use_qalora", "fan_in_fan_out", "use_bdlora")
_FIRST_WITH_UPRIGHT_STACKS = (0, 19, 1)


@dataclass(frozen=True)
class AdapterConfig:
    alpha: float
    alpha_by_pattern: Mapping[str, float]
    is_rank_stabilized: bool
    is_dora: bool
    # Older releases of PEFT read stacked experts as [expert, in, out]. The shapes alone do not always tell.
    transposes_stacks: bool | None  # None if it names no release

    @classmethod
    def load(cls, path: Path) -> "AdapterConfig":
        config = read_json(path)
        odd = {key: config[key] for key in _NOT_MERGEABLE if config.get(key)}
        for key, allowed, default in (("peft_type", ("LORA",), None), ("init_lora_weights", _PLAIN_STARTS, True)):
            odd |= {} if config.get(key, default) in allowed else {key: config.get(key)}
        for key, value in odd.items():
            raise InputError(
                f"{path} has {key} {value!r:.40}, which m3q does not merge. Merge it with PEFT, then quantize."
            )
        alpha, patterns = config.get("lora_alpha"), config.get("alpha_pattern") or {}
        if not isinstance(patterns, dict) or not all(
            isinstance(n, int | float) and math.isfinite(n) for n in (alpha, *patterns.values())
        ):
            raise InputError(f"{path} needs numbers for lora_alpha and in alpha_pattern. Save the adapter again.")
        release = tuple(map(int, re.findall(r"\d{1,6}", str(config.get("peft_version")))[:3]))
        is_rank_stabilized, is_dora = bool(config.get("use_rslora")), bool(config.get("use_dora"))
        return cls(
            config["lora_alpha"],
            patterns,
            is_rank_stabilized,
            is_dora,
            release < _FIRST_WITH_UPRIGHT_STACKS if release else None,
        )

    def scale(self, module: str, rank: int) -> float:
        """The first pattern that matches the end of the name counts. It may name the module's `weight` too."""
        matching = (
            alpha
            for pattern, alpha in self.alpha_by_pattern.items()
            if any(pattern_finds(rf"(.*\.)?({pattern})$", name, anchored=True) for name in (module, f"{module}.weight"))
        )
        return next(matching, self.alpha) / (rank**0.5 if self.is_rank_stabilized else rank)
