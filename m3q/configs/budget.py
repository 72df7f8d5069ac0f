"""How large the user lets a model be, and how it is to be served."""

from dataclasses import asdict, fields
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StrictFloat
from pydantic.dataclasses import dataclass

from m3q.configs.gpus import Gpus
from m3q.configs.plan import AUTO, DENSE_BIT_WIDTHS, GROUP_SIZES, choices_text
from m3q.configs.settings import Bytes, Settings, Text, Tokens, UserPath, Words, settings_of
from m3q.errors import InputError

DEFAULT_DENSE_BITS = 8
DEFAULT_GROUP_SIZE = 128
DEFAULT_CONTEXT = 32_768
_DENSE_CHOICES = (*DENSE_BIT_WIDTHS, AUTO)


class Cache(StrEnum):
    AUTO = "auto"
    BF16 = "bf16"
    FP8 = "fp8"


@dataclass(frozen=True, kw_only=True)
class ServingBudget(Settings):
    """The GPUs that are to serve a model, and their load. None leaves a setting to a plan file, or to its default."""

    gpus: Text | None = None
    context: Tokens | None = None
    concurrency: Annotated[int | None, Field(ge=1, le=65_536, description="Give 1 or more, up to 65,536.")] = None
    cache: Cache | None = None
    indexer_cache: Cache | None = None
    utilization: Annotated[
        StrictFloat | None, Field(gt=0, le=1, description="Give a share of the GPUs' memory, such as 0.95.")
    ] = None
    vision: bool = False
    draft: bool = False  # whether the checkpoint's draft model is served too

    def __post_init__(self) -> None:
        if Cache.AUTO in self.caches:
            raise InputError("A budget needs the caches' type. Give bf16 or fp8, and not auto.")

    @classmethod
    def stored(cls, entry: Any, where: str) -> "ServingBudget":
        """Read a manifest's `serving`. Anyone may have written it, so only checked values reach a command."""
        try:
            if not isinstance(entry, dict | None):
                raise InputError("It must be an object.")
            budget = settings_of(cls, entry or {})
            if budget.gpus is not None:
                budget.require_usable_caches(Gpus.parse(budget.gpus))
        except InputError as error:
            raise InputError(
                f'{where} is damaged, in its serving budget. {error!s:.300} Restore it, or set "serving" to null.'
            ) from error
        return budget

    @property
    def caches(self) -> tuple[Cache, Cache]:
        """The types of the KV cache and of the indexer's cache."""
        return self.cache or Cache.BF16, self.indexer_cache or self.cache or Cache.BF16

    @property
    def given(self) -> dict[str, Any]:
        """The serving settings that are not left open."""
        return {name: value for name in SERVING_FIELDS if (value := getattr(self, name))}

    def to_json(self) -> dict[str, Any]:
        settled = {"concurrency": self.concurrency or 1, "cache": self.caches[0].value}
        stored = asdict(ServingBudget(**self.given)) | settled
        return {name: value for name, value in stored.items() if value or name != "draft"}  # 0.1.0 stored none

    def require_usable_caches(self, gpus: Gpus) -> None:
        if Cache.FP8 in self.caches and not gpus.has_fp8:
            flag = "--cache" if self.cache is Cache.FP8 else "--indexer-cache"
            raise InputError(
                f"{gpus.name} has no FP8 (its compute capability is {gpus.compute_capability}), so it cannot hold "
                f"an FP8 cache. Use {flag} bf16."
            )


SERVING_FIELDS = tuple(field.name for field in fields(ServingBudget))


def has_fp8_cache(serving: Any) -> bool:
    """Whether a manifest's `serving` is for an FP8 KV cache."""
    return ServingBudget.stored(serving, "The manifest").cache is Cache.FP8


@dataclass(frozen=True, kw_only=True)
class ServeSettings(Settings):
    gpus: Text | None = None
    cache: Cache = Cache.AUTO  # the budget's
    draft: bool | None = None  # the same
    bits: StrictFloat | None = None
    plan: UserPath | None = None
    dense_bits: int | None = None
    group_size: int | None = None
    vllm_args: Words = ()

    def __post_init__(self) -> None:
        if self.gpus is not None and not self.gpus.strip(" 0"):
            raise InputError(f"--gpus is {self.gpus!r}. Give a count, or GPUs such as 2x96GB.")
        if (self.dense_bits or self.group_size) and self.bits is None and not self.plan:
            raise InputError("--dense-bits and --group-size are for rounding on load. Add --bits or --plan.")

    @property
    def rounding(self) -> dict[str, Any]:
        """The plugin's settings for rounding on load. There are none for a checkpoint that is served as it is."""
        asked = {"bits": self.bits, "plan": self.plan and str(self.plan.resolve())}
        asked |= {"dense_bits": self.dense_bits, "group_size": self.group_size}
        return {key: value for key, value in asked.items() if value is not None}


class Mix(StrEnum):
    EXPERT = "expert"
    LAYER = "layer"


def _number_or_word(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return int(word) if (word := value.strip().lower()).isdecimal() and len(word) < 9 else word


@dataclass(frozen=True, kw_only=True)
class Budget(ServingBudget):
    """None leaves a setting to the plan file, or to its default. Every limit that is given holds.

    `format`, and the range of `bits` that follows from it, are checked by `Problem.of`, since formats need torch.
    """

    bits: StrictFloat | None = None
    size: Bytes | None = None
    format: Annotated[Text, AfterValidator(lambda key: key.strip().lower())] | None = None  # of the experts
    dense_bits: Annotated[
        Literal[_DENSE_CHOICES] | None,  # type: ignore[valid-type]
        BeforeValidator(_number_or_word),
        Field(description=f"Use {choices_text(_DENSE_CHOICES)}."),
    ] = None
    group_size: Literal[GROUP_SIZES] | None = None  # type: ignore[valid-type]
    mix: Mix | None = None
    plan: UserPath | None = None

    def __post_init__(self) -> None:
        if all(limit is None for limit in (self.bits, self.size, self.gpus, self.plan)):
            raise InputError(
                "Say how small the model should be: --bits 3.2, --size 170GB, --gpus 2x96GB or --plan FILE."
            )
        ServingBudget.__post_init__(self)
        if self.plan is None:
            self.require_gpus_for_load()

    def require_gpus_for_load(self) -> None:
        if self.gpus is None and (self.context or (self.concurrency or 1) > 1):
            raise InputError("--context and --concurrency say what the GPUs must hold. Add --gpus, such as 2x96GB.")
