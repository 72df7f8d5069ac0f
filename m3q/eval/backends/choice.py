"""Choose each model's back end, and have it answer what the cache cannot."""

import gc
import os
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec

import torch

from m3q.checkpoint.disk import require_disk
from m3q.configs.evaluation import NO_REFERENCE, Backend, Evaluation
from m3q.configs.progress import Progress
from m3q.configs.units import size_text
from m3q.errors import InputError
from m3q.eval.backends.api import Api, served_name
from m3q.eval.backends.endpoint import Endpoint
from m3q.eval.backends.generation import generate
from m3q.eval.backends.local import LocalModel
from m3q.eval.backends.placement import Placement, free_memory, place
from m3q.eval.backends.server import SERVED_NAME, vllm_server
from m3q.eval.cache import AnswerCache, cache_folder
from m3q.eval.conversation import Conversation
from m3q.eval.questions import Answer, Answers, Continuation, Prompt, Question
from m3q.eval.subjects import Subject
from m3q.models.served import naming_faults

_FITS_VLLM = 0.88  # of the GPUs' free memory in weights
_MOST_STREAMED_FOR_A_TOKEN = 8e9


@dataclass(frozen=True)
class Answerer:
    subject: Subject
    evaluation: Evaluation
    conversation: Conversation
    device: torch.device
    backend: Backend
    why: str
    api: Api | None

    @classmethod
    def choose(
        cls, subject: Subject, evaluation: Evaluation, conversation: Conversation, device: torch.device, role: str
    ) -> "Answerer":
        """`role` is the prefix of the model's own flags: "reference_" or none."""
        if url := getattr(evaluation, f"{role}url"):
            key = os.environ.get(f"M3Q_{role.upper()}API_KEY") or os.environ.get("OPENAI_API_KEY")
            endpoint = Endpoint(url, key and key.strip(), evaluation.timeout)
            name = served_name(
                endpoint, getattr(evaluation, f"{role}api_model"), f"--{role.replace('_', '-')}api-model"
            )
            why = f"it is served as {name} at {endpoint.address}"
            return cls(subject, evaluation, conversation, device, Backend.API, why, Api(endpoint, name, conversation))
        return cls(subject, evaluation, conversation, device, *_local_backend(subject, evaluation, device), None)

    @property
    def settings(self) -> dict[str, object]:
        """What the answers depend on, besides the model and the question."""
        if self.api:
            return {"backend": self.backend, "address": self.api.endpoint.address, "served_as": self.api.model}
        if self.backend is Backend.VLLM:
            return {"backend": self.backend, "vllm": version("vllm"), "arguments": self.evaluation.vllm_args}
        return {"backend": self.backend, "device": self.device.type}

    def require_able(self, questions: Sequence[Question]) -> None:
        if self.api:
            self.api.require_able(questions)
            return
        cache = self._cache(self.evaluation.fresh)
        waiting = [question for question in questions if not cache.get(question)]
        generates = any(isinstance(question, Prompt) for question in waiting)
        if generates and self.backend is Backend.TORCH and self.evaluation.backend is not Backend.TORCH:
            streamed = self._placement().streamed_bytes
            if streamed > _MOST_STREAMED_FOR_A_TOKEN:
                raise InputError(
                    f"{self.subject.name} does not fit here, so every generated token would read "
                    f"{size_text(streamed)} from the disk. Use kl or a log-likelihood task such as mmlu, which read "
                    f"it a few times in all; or a server (--url, --reference-url); or --reference {NO_REFERENCE}. "
                    "--backend torch goes ahead regardless."
                )
        if waiting:
            require_disk([(self.subject.source.folder, self.subject.source.missing_bytes())])

    def answer(self, questions: Sequence[Question], progress: Progress) -> Answers:
        cache = self._cache(self.evaluation.fresh)
        answers = {question: found for question in questions if (found := cache.get(question))}
        waiting = [question for question in questions if question not in answers]
        known = f" {len(answers):,} of {len(questions):,} answers are cached." if answers else ""
        progress.say(f"{self.subject.name}: back end {self.backend}, since {self.why}.{known}")
        with closing(self._work(waiting, progress)) as work:
            for _ in progress.track("Answering", range(len(waiting)), len(questions)) if waiting else ():
                question, answers[question] = next(work)
                cache.add(question, answers[question])
        if waiting and self.backend is Backend.TORCH:  # the next model needs the memory
            gc.collect()
            torch.cuda.empty_cache()
        return answers

    def _cache(self, fresh: bool) -> AnswerCache:
        return AnswerCache(cache_folder(model=self.subject.fingerprint, **self.settings), fresh)

    def _placement(self) -> Placement:
        return place(self.subject.survey, free_memory(self.device, every_gpu=":" not in self.evaluation.device))

    def _work(
        self, questions: Sequence[Question], progress: Progress
    ) -> Generator[tuple[Question, Answer], None, None]:
        if self.api:
            yield from self.api.answer(questions)
        elif self.backend is Backend.VLLM:
            log = cache_folder(model=self.subject.fingerprint, **self.settings) / "vllm.log"
            length = min(max(each.length for each in questions), self.conversation.longest_context)
            progress.say(f"Starting vLLM. Its log is {log}.")
            with vllm_server(self.subject.source, length, self.evaluation, log) as endpoint:
                yield from Api(endpoint, SERVED_NAME, self.conversation).answer(questions)
        else:
            model = LocalModel(self.subject.model, self._placement())
            if streamed := model.placement.streamed_bytes:
                progress.say(f"{size_text(streamed)} of it do not fit in memory, and are read for every pass.")
            yield from model.score([each for each in questions if isinstance(each, Continuation)])
            prompts = [each for each in questions if isinstance(each, Prompt)]
            yield from generate(model, prompts, self.conversation, self.subject.end_tokens)


def _local_backend(subject: Subject, evaluation: Evaluation, device: torch.device) -> tuple[Backend, str]:
    if subject.source.adapter:
        return Backend.TORCH, "its adapter is merged as it is read"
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
    if subject.survey.total_bytes > _FITS_VLLM * sum(free_memory(device, every_gpu=True).values()):
        return Backend.TORCH, "it is too large for vLLM on these GPUs"
    if naming_faults(subject.survey.family, subject.survey.inventory):
        return Backend.TORCH, "vLLM does not read its layout"
    return Backend.VLLM, "vLLM is installed and the model fits the GPUs"
