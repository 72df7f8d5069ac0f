"""What the user asks of `convert`."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from m3q.configs.effort import Effort
from m3q.configs.recipe import TuningRecipe
from m3q.configs.scheme import MXFP4, NVFP4, Scheme
from m3q.errors import InputError


class Target(StrEnum):
    VLLM_NATIVE = "vllm-native"
    NVFP4 = "nvfp4"
    MXFP4 = "mxfp4"
    BF16 = "bf16"


class Dialect(StrEnum):
    MODELOPT = "modelopt"
    COMPRESSED_TENSORS = "compressed-tensors"


class Activations(StrEnum):
    FP4 = "fp4"
    BF16 = "bf16"


class DenseFormat(StrEnum):
    BF16 = "bf16"
    MXFP8 = "mxfp8"


class RouterDtype(StrEnum):
    SOURCE = "source"
    BF16 = "bf16"


@dataclass(frozen=True, kw_only=True)
class Conversion(TuningRecipe):
    target: Target
    dialect: Dialect | None = None
    activations: Activations | None = None
    dense_format: DenseFormat = DenseFormat.BF16
    router_dtype: RouterDtype = RouterDtype.SOURCE
    text_only: bool = False
    link: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for_fp4 = {
            "--dialect": self.dialect,
            "--activations": self.activations,
            "--dense-format": self.dense_format is not DenseFormat.BF16,
            "--router-dtype": self.router_dtype is not RouterDtype.SOURCE,
        }
        if not self.scheme and (flag := next((flag for flag, given in for_fp4.items() if given), None)):
            raise InputError(f"{flag} is for nvfp4 and mxfp4, and --target {self.target} rounds nothing. Drop it.")
        if self.target is Target.MXFP4 and self.dialect is Dialect.MODELOPT:
            raise InputError("vLLM reads MXFP4 experts in the compressed-tensors dialect only. Drop --dialect.")
        if self.target is Target.BF16 and self.text_only:
            raise InputError("--text-only writes vLLM's own class, and --target bf16 is for transformers. Drop one.")

    @property
    def scheme(self) -> Scheme | None:
        """What the experts are rounded to, if the target rounds."""
        return {Target.NVFP4: NVFP4, Target.MXFP4: MXFP4}.get(self.target)

    @property
    def chosen_dialect(self) -> Dialect:
        return self.dialect or (Dialect.MODELOPT if self.target is Target.NVFP4 else Dialect.COMPRESSED_TENSORS)

    @property
    def rounds_activations(self) -> bool:
        """NVFP4 does by default, as NVIDIA's checkpoints do, unless there is to be no data for its input scales."""
        if self.activations:
            return self.activations is Activations.FP4
        return self.target is Target.NVFP4 and (self.effort is not Effort.RTN or bool(self.calib))

    @property
    def has_input_scales(self) -> bool:
        return self.rounds_activations and self.target is Target.NVFP4

    @property
    def settings(self) -> dict[str, Any]:
        """This recipe's share of what decides the output's bytes."""
        settings: dict[str, Any] = {"target": self.target.value, "text_only": self.text_only}
        if self.scheme:
            settings["dialect"] = self.chosen_dialect.value
            settings["activations"] = (Activations.FP4 if self.rounds_activations else Activations.BF16).value
            settings |= {"dense_format": self.dense_format.value, "router_dtype": self.router_dtype.value}
        return settings
