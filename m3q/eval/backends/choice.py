"""Choose each model's back end, and have it answer what the cache cannot."""

import gc
import math
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import torch

from m3q.checkpoint.writer import require_disk
from m3q.configs.budget import Cache
from m3q.configs.evaluation import KL, NO_REFERENCE, Backend, Evaluation
from m3q.configs.progress import Progress
from m3q.configs.stored import digest
from m3q.configs.units import size_text
from m3q.errors import InputError
from m3q.eval.backends.api import Api, Endpoint, key_for, served_name
from m3q.eval.backends.local import LocalModel, Placement, free_memory, generate, place
from m3q.eval.backends.pace import estimated_seconds
from m3q.eval.backends.server import SERVED_NAME, vllm_server
from m3q.eval.cache import AnswerCache, cache_folder
from m3q.eval.conversation import Answer, Answers, Continuation, Conversation, Prompt, Question
from m3q.eval.models import EvalModel
from m3q.models.served import naming_faults

REFERENCE = "reference_"
_CACHE_FLAGS = {"cache": "kv-cache-dtype", "indexer_cache": "indexer-kv-dtype"}
_FITS_VLLM = 0.88  # of the GPUs' free memory in weights
_MOST_STREAMED_FOR_A_TOKEN = 8e9
_ASKED_AGAIN = 32  # at most, of an interrupted run's answers


@dataclass(frozen=True)
class Answerer:
    model: EvalModel
    evaluation: Evaluation
    conversation: Conversation
    device: torch.device
    backend: Backend
    why: str
    api: Api | None
    role: str

    @classmethod
    def choose(
        cls, model: EvalModel, evaluation: Evaluation, conversation: Conversation, device: torch.device, role: str
    ) -> "Answerer":
        """Choose the back end. `role` is the prefix of the model's own flags: `REFERENCE` or none."""
        if url := getattr(evaluation, f"{role}url"):
            endpoint = Endpoint(url, key_for(url, f"M3Q_{role.upper()}API_KEY"), evaluation.timeout)
            name = served_name(
                endpoint, getattr(evaluation, f"{role}api_model"), f"--{role.replace('_', '-')}api-model"
            )
            why = f"it is served as {name} at {endpoint.address}"
            return cls(
                model, evaluation, conversation, device, Backend.API, why, Api(endpoint, name, conversation), role
            )
        return cls(model, evaluation, conversation, device, *_local_backend(model, evaluation, device), None, role)

    @property
    def settings(self) -> dict[str, object]:
        """What the answers depend on, besides the model and the question."""
        if self.api:
            return {"backend": self.backend, "address": self.api.endpoint.address, "served_as": self.api.model}
        if self.backend is Backend.VLLM:
            arguments = self.evaluation.vllm_args
            caches = {name: _given_cache(name, arguments) or own for name, own in self.model.served_caches.items()}
            return {"backend": self.backend, "vllm": version("vllm"), "arguments": arguments, **caches}
        caches = dict.fromkeys(self.model.fp8_caches, Cache.FP8)
        return {"backend": self.backend, "device": self.device.type, **caches}

    def require_distinct(self, other: "Answerer") -> None:
        """Refuse to compare a served model with itself."""
        if self.api and other.api and len({(api.endpoint.server, api.model) for api in (self.api, other.api)}) == 1:
            raise InputError(
                f"--url and --reference-url both lead to {self.api.model} at {self.api.endpoint.address}, which would "
                "be compared with itself. Give each model's own address, or --api-model and --reference-api-model."
            )

    def require_able(self, questions: Sequence[Question]) -> None:
        if self.api:
            self.api.require_able(questions)
            return
        waiting = self._waiting(questions)
        generates = any(isinstance(question, Prompt) for question in waiting)
        if generates and self.backend is Backend.TORCH and self.evaluation.backend is not Backend.TORCH:
            streamed = self._placement().streamed_bytes
            if streamed > _MOST_STREAMED_FOR_A_TOKEN:
                raise InputError(
                    f"{self.model.name} does not fit here, so every generated token would read "
                    f"{size_text(streamed)} from the disk. Use kl or a log-likelihood task such as mmlu, which read "
                    f"it a few times in all; or a server (--url, --reference-url); or --reference {NO_REFERENCE}. "
                    "--backend torch goes ahead regardless."
                )
        if waiting:
            missing = self.model.source.missing_bytes()
            if missing > (self.evaluation.max_disk or missing):
                raise InputError(
                    f"Only {KL} can keep to --max-disk. The other tasks would download all of {self.model.name}, "
                    f"{size_text(missing)}. Run them apart, or on a server (--url, --reference-url)."
                )
            require_disk([(self.model.source.folder, missing)])

    def seconds_for(self, questions: Sequence[Question]) -> float:
        """Roughly how long this process will work on what the cache cannot answer. A server's time is not known."""
        if self.backend is not Backend.TORCH or not (waiting := self._waiting(questions)):
            return 0.0
        return estimated_seconds(self.model.loaded, self._placement(), waiting)

    def _waiting(self, questions: Sequence[Question]) -> list[Question]:
        cache = self._cache()
        return [question for question in questions if not cache.get(question)]

    def answer(self, questions: Sequence[Question], progress: Progress) -> Answers:
        if self._is_under_test:
            self._drop_stale_answers(questions, progress)
        cache = self._cache()
        answers = {question: found for question in questions if (found := cache.get(question))}
        waiting = [question for question in questions if question not in answers]
        known = f" {len(answers):,} of {len(questions):,} answers are cached." if answers else ""
        progress.say(f"{self.model.name}: back end {self.backend}, since {self.why}.{known}")
        with closing(self._work(waiting, progress)) as work:
            for _ in progress.track("Answering", range(len(waiting)), len(questions)) if waiting else ():
                question, answers[question] = next(work)
                cache.add(question, answers[question])
        if waiting and self.backend is Backend.TORCH:  # the next model needs the memory
            gc.collect()
            torch.cuda.empty_cache()
        return answers

    def _drop_stale_answers(self, questions: Sequence[Question], progress: Progress) -> None:
        """A candidate's server resumes only the same questions, and under a gate only if it still answers the same."""
        cache = self._cache()
        cache.keep_only_for(questions)
        if self.evaluation.fresh:
            cache.clear()
        answered = [question for question in questions if cache.get(question)]
        if self.evaluation.max_drop is None or not answered:
            return
        again = dict(self._work(answered[:: max(math.ceil(len(answered) / _ASKED_AGAIN), 2)], progress))
        if any(cache.get(question) != answer for question, answer in again.items()):
            progress.say("The server's answers differ from those of the interrupted run, so it is asked everything.")
            cache.clear()
            for question, answer in again.items():
                cache.add(question, answer)

    def finish(self) -> None:
        """Drop the answers of a candidate's server, which were kept only to resume. It may load anything next."""
        if self._is_under_test:
            self._cache().clear()

    def distrust(self, questions: Sequence[Question]) -> None:
        """Drop a server's answers to these questions, so that it is asked again once it has been mended."""
        if self.api:
            self._cache().forget(questions)

    @property
    def _is_under_test(self) -> bool:
        return bool(self.api) and self.role != REFERENCE

    def _cache(self) -> AnswerCache:
        return AnswerCache(self._folder, self.evaluation.fresh)

    @cached_property
    def _folder(self) -> Path:
        if self.api:  # version 1 kept a server's aborted replies as finished
            server = digest(self.api.endpoint.server, self.api.endpoint.is_chat, self.api.model)
            return cache_folder(self.model, {"backend": self.backend, "server": server, "role": self.role}, None)
        v1_key = {name: value for name, value in self.settings.items() if name not in _CACHE_FLAGS}
        if self.backend is Backend.VLLM:  # version 1 always asked for BF16 caches
            is_same = Cache.FP8 not in self.model.served_caches.values()
        else:  # and never rounded activations or caches
            is_same = not (self.model.may_round_activations or self.model.fp8_caches)
        return cache_folder(self.model, self.settings, v1_key if is_same else None)

    def _placement(self) -> Placement:
        return place(self.model.index, free_memory(self.device, every_gpu=":" not in self.evaluation.device))

    def _work(
        self, questions: Sequence[Question], progress: Progress
    ) -> Generator[tuple[Question, Answer], None, None]:
        if self.api:
            yield from self.api.answer(questions)
        elif self.backend is Backend.VLLM:
            log = self._folder / "vllm.log"
            length = min(max(each.length for each in questions), self.conversation.longest_context)
            progress.say(f"Starting vLLM. Its log is {log}.")
            with vllm_server(self.model.source, self.model.asked_cache, length, self.evaluation, log) as endpoint:
                yield from Api(endpoint, SERVED_NAME, self.conversation).answer(questions)
        else:
            model = LocalModel(self.model.loaded, self._placement())
            if streamed := model.placement.streamed_bytes:
                progress.say(f"{size_text(streamed)} of it do not fit in memory, and are read for every pass.")
            yield from model.score([each for each in questions if isinstance(each, Continuation)])
            prompts = [each for each in questions if isinstance(each, Prompt)]
            yield from generate(model, prompts, self.conversation, self.model.end_tokens)


def _given_cache(name: str, arguments: Sequence[str]) -> str | None:
    """The type that --vllm-args give a cache, which wins over the budget's."""
    words = [piece for word in arguments for piece in word.split("=", 1)]
    given = [value for flag, value in pairwise(words) if flag.replace("_", "-").endswith(_CACHE_FLAGS[name])]
    return given[-1] if given else None


def _local_backend(model: EvalModel, evaluation: Evaluation, device: torch.device) -> tuple[Backend, str]:
    if model.source.adapter:
        return Backend.TORCH, "its adapter is merged as it is read"
    if format := model.source.other_format:
        if evaluation.backend is Backend.VLLM:
            raise InputError(
                f"{model.name} is in the {format} format, which m3q does not serve with vLLM. "
                "Use --backend torch, or --url with a server that reads it."
            )
        return Backend.TORCH, f"m3q does not serve {format} with vLLM"
    has_vllm = find_spec("vllm") is not None
    if evaluation.backend is Backend.VLLM and not has_vllm:
        raise InputError("vLLM is not installed here. Run `pip install 'm3q[vllm]'`, or use --backend torch.")
    if evaluation.backend in (Backend.TORCH, Backend.VLLM):
        return evaluation.backend, "it was asked for"
    if device.type == "cpu":
        return Backend.TORCH, "this runs on a CPU"
    if not has_vllm:
        return Backend.TORCH, "vLLM is not installed"
    if ":" in evaluation.device:
        return Backend.TORCH, "--device names one GPU"
    if model.index.total_bytes > _FITS_VLLM * sum(free_memory(device, every_gpu=True).values()):
        return Backend.TORCH, "it is too large for vLLM on these GPUs"
    if naming_faults(model.index.family, model.index.inventory):
        return Backend.TORCH, "vLLM does not read its layout"
    return Backend.VLLM, "vLLM is installed and the model fits the GPUs"
