"""What the user asks of `eval` and `chat`."""

from enum import StrEnum
from typing import Annotated

from pydantic import Field, StrictFloat
from pydantic.dataclasses import dataclass

from m3q.configs.budget import Cache
from m3q.configs.settings import Bytes, Settings, Text, UserPath, Words, repeated
from m3q.configs.units import parse_count
from m3q.errors import InputError

KL, NEEDLE = "kl", "needle"
NO_REFERENCE = "none"
_SECRET_FLAGS = ("--api-key", "--hf-token")

_Temperature = Annotated[StrictFloat | None, Field(ge=0)]
_Seed = Annotated[int, Field(ge=0, lt=2**31, description="Give a whole number from 0 to 2,147,483,647.")]


class Backend(StrEnum):
    AUTO = "auto"
    TORCH = "torch"
    VLLM = "vllm"
    API = "api"


def _listed(text: str, flag: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def _counts(text: str, flag: str) -> list[int]:
    return [parse_count(word, flag) for word in _listed(text, flag)]


@dataclass(frozen=True, kw_only=True)
class Evaluation(Settings):
    """None leaves a setting to the task, the model or the device."""

    tasks: Annotated[tuple[str, ...], repeated(_listed)]
    reference: Text | None = None
    limit: Annotated[int | None, Field(ge=1)] = None
    data: UserPath | None = None
    text: Annotated[tuple[UserPath, ...], repeated(lambda path, flag: [path])] = ()
    seq_len: Annotated[int | None, Field(ge=2)] = None
    context: Annotated[tuple[Annotated[int, Field(ge=128)], ...], repeated(_counts)] = ()
    num_fewshot: Annotated[int | None, Field(ge=0)] = None
    chat: bool | None = None
    max_tokens: Annotated[int | None, Field(ge=1)] = None
    temperature: _Temperature = None
    seed: _Seed = 0
    metric: Text | None = None
    max_drop: Annotated[StrictFloat | None, Field(ge=0)] = None
    max_kl: Annotated[StrictFloat | None, Field(ge=0)] = None
    backend: Backend = Backend.AUTO
    device: Text = "auto"
    cache: Cache = Cache.AUTO  # of the candidates; auto is each one's budget
    max_disk: Bytes | None = None  # for the weights of a model on the hub
    url: Text | None = None
    reference_url: Text | None = None
    api_model: Text | None = None
    reference_api_model: Text | None = None
    timeout: Annotated[StrictFloat, Field(ge=0.1)] = 1800
    vllm_args: Words = ()
    allow_unsafe_code: bool = False
    fresh: bool = False
    update_card: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "tasks", tuple(dict.fromkeys(self.tasks)))
        if not self.tasks:
            raise InputError(f"--tasks names no task. Give gsm8k, {KL}, {NEEDLE}, or any other of lm-eval's.")
        if self.backend is Backend.API and not self.url:
            raise InputError("--backend api needs the server's address: --url http://HOST:8000/v1.")
        if self.url and self.backend not in (Backend.AUTO, Backend.API):
            raise InputError(f"--url names a server, and --backend {self.backend} would not use it. Drop one of them.")
        if self.url and self.cache is not Cache.AUTO:
            raise InputError("--cache cannot change the server at --url. Start that with the cache, and drop the flag.")
        if self.metric and self.tasks == (KL,):
            raise InputError(f"--metric chooses among a task's scores, and {KL} is judged by its mean. Drop the flag.")
        if (self.api_model and not self.url) or (self.reference_api_model and not self.reference_url):
            raise InputError("--api-model needs --url, and --reference-api-model needs --reference-url.")
        if any(word.replace("_", "-").startswith(_SECRET_FLAGS) for word in self.vllm_args):
            raise InputError("--vllm-args are written to the report, so give no key there. The hub's goes in HF_TOKEN.")
        for flag, given, users in (
            ("--max-kl", self.max_kl, (KL,)),
            ("--seq-len", self.seq_len, (KL,)),
            ("--max-disk", self.max_disk, (KL,)),
            ("--text", self.text or None, (KL, NEEDLE)),
            ("--context", self.context or None, (NEEDLE,)),
        ):
            if given is not None and not set(users) & set(self.tasks):
                raise InputError(f"{flag} is for {' and '.join(users)}, which --tasks does not name. Add the task.")

    @property
    def kl_bound(self) -> float | None:
        """The highest mean KL that passes. --max-drop sets it only if kl is the sole task: their units differ."""
        return self.max_drop if self.max_kl is None and self.tasks == (KL,) else self.max_kl


@dataclass(frozen=True, kw_only=True)
class ChatSettings(Settings):
    """None leaves a setting to the model."""

    system: Text | None = None
    max_tokens: Annotated[int | None, Field(ge=1)] = None
    temperature: _Temperature = None
    seed: _Seed | None = None
    device: Text = "auto"
