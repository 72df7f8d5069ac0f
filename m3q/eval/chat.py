"""`m3q chat`: a conversation with one checkpoint, on the `torch` back end."""

import re
import secrets
import shlex
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import BaseModel, Field, ValidationError

from m3q.checkpoint.source import Source
from m3q.checkpoint.writer import require_disk
from m3q.configs.evaluation import ChatSettings
from m3q.configs.progress import Progress
from m3q.configs.units import size_text
from m3q.data.chat import plain_text
from m3q.data.rows import Chat
from m3q.errors import InputError
from m3q.eval.backends.local import LEAST_TEMPERATURE, LocalModel, free_memory, place
from m3q.eval.conversation import REASONING_TOKENS, Conversation
from m3q.eval.models import EvalModel
from m3q.models.ragged import History, Run
from m3q.models.served import naming_faults
from m3q.quantize.device import named_device

_ANSWER_TOKENS = 4096
_PASS_TOKENS = 2048  # of a long prompt at a time
_NEXT_PLAIN_TURN = "\nUser:"


class Parts(NamedTuple):
    reasoning: str
    answer: str


class Sampling(BaseModel):
    """The fields of generation_config.json that choose a token. A temperature of 0 is greedy."""

    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1.0
    top_k: int = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0

    @classmethod
    def of(cls, config: Mapping[str, Any], temperature: float | None) -> "Sampling":
        given = {key: value for key, value in config.items() if value is not None}
        if temperature is not None or not given.get("do_sample", "temperature" in given):
            given["temperature"] = temperature or 0.0
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(
                f"generation_config.json has {fault['loc'][0]} {fault['input']!r:.40}. {fault['msg']}."
            ) from None

    def choose(self, tokens: Sequence[int], logits: torch.Tensor, generator: torch.Generator) -> int:
        from transformers.generation import logits_process as steps

        ids, scores = torch.tensor([tokens], device=logits.device), logits[None]
        scores = steps.RepetitionPenaltyLogitsProcessor(self.repetition_penalty)(ids, scores)
        if self.temperature < LEAST_TEMPERATURE:
            return int(scores.argmax())
        scores = steps.TopKLogitsWarper(self.top_k if self.top_k > 0 else len(logits))(ids, scores / self.temperature)
        scores = steps.MinPLogitsWarper(self.min_p)(ids, steps.TopPLogitsWarper(self.top_p)(ids, scores))
        return int(torch.multinomial(scores.softmax(-1), 1, generator=generator))


class ChatSession:
    """It keeps the messages, and the keys and values of the tokens that the next prompt may begin with."""

    def __init__(self, name: str, settings: ChatSettings, progress: Progress) -> None:
        device, self._settings = named_device(settings.device), settings
        self.model = model = EvalModel.of(Source.locate(name, any_format=True)).as_candidate()
        placement = place(model.index, free_memory(device, every_gpu=":" not in settings.device))
        if placement.streamed_bytes or placement.cache_tokens < 2:
            raise _does_not_fit(name, model)
        require_disk([(model.source.folder, model.source.missing_bytes())])
        longest = min(model.index.architecture.longest_context, placement.cache_tokens)
        self._conversation = Conversation(
            model.tokenizer, model.index.family.thinking_tags, longest, None, date.today()
        )
        self.sampling = Sampling.of(model.generation_config, settings.temperature)
        self.seed = secrets.randbits(31) if settings.seed is None else settings.seed
        self._generator = torch.Generator(placement.main).manual_seed(self.seed)
        if not self._conversation.template:
            progress.say(f"{name} has no chat template, so the turns are written as `User:` and `Assistant:`.")
        progress.say(f"Loading {name} ({size_text(model.index.total_bytes)}) on {device}.")
        self._local = LocalModel(model.loaded, placement)
        self._history, self._cached = History(), list[int]()
        self.messages: list[dict[str, str]] = []

    @torch.inference_mode()
    def reply(self, message: str, show: Callable[[Parts], None] = lambda new: None) -> dict[str, Any]:
        """Answer a message. `show` gets each new piece. A reply that is interrupted leaves no trace in the history."""
        if not message.strip():
            raise InputError("The prompt is empty. Give some text.")
        conversation = self._conversation
        asked = {"role": "user", "content": message.encode(errors="replace").decode()}
        prompt = self._render([*self.messages, asked])
        tokens = conversation.encode(prompt, add_special_tokens=not conversation.template)
        if (room := conversation.longest_context - len(tokens)) < 1:
            raise InputError(
                f"The conversation has {len(tokens):,} tokens, and there is room for {conversation.longest_context:,} "
                "with the reply. Shorten the message, or start again with /clear."
            )
        is_open = prompt.rstrip().endswith(tuple(opening for opening, _ in conversation.tags))
        budget = self._settings.max_tokens or _ANSWER_TOKENS + REASONING_TOKENS * (is_open or conversation.reasons)
        first, shown, has_ended, is_last = len(tokens), Parts("", ""), False, False
        stops = () if conversation.template else (_NEXT_PLAIN_TURN,)
        while not is_last:
            token = self.sampling.choose(tokens, self._next_logits(tokens), self._generator)
            if not (has_ended := token in self.model.end_tokens):
                tokens.append(token)
            text = conversation.decode(tokens[first:])
            for stop in (stop for stop in stops if stop in text):
                text, has_ended = text.partition(stop)[0], True
            if not (is_last := has_ended or len(tokens) - first >= min(budget, room)):
                text = _settled(text, [*stops, *(tag for pair in conversation.tags for tag in pair)])
            parts = split_reply(text, conversation, is_open)
            parts = Parts(*(conversation.without_special_tokens(part).strip() for part in parts))
            show(Parts(*(part[len(old) :] for part, old in zip(parts, shown, strict=True))))
            shown = parts
        self.messages += [asked, self._handed_back(shown)]
        result = {"reply": shown.answer, "reasoning": shown.reasoning, "finished": has_ended}
        return result | {"tokens": len(tokens) - first, "sampling": self.sampling.model_dump(), "seed": self.seed}

    def _render(self, messages: list[dict[str, str]]) -> str:
        system = [{"role": "system", "content": self._settings.system}] if self._settings.system else []
        if self._conversation.template:
            return self._conversation.render(system + messages, advice="Try another message, or no --system.")
        return plain_text(Chat([*system, *messages])).text + "\n\nAssistant:"

    def _handed_back(self, parts: Parts) -> dict[str, str]:
        """The assistant's turn, with its reasoning. The template decides which turns keep theirs, as on a server."""
        turn = {"role": "assistant", "content": parts.answer}
        if not parts.reasoning:
            return turn
        if "reasoning_content" in (self._conversation.template or ""):
            return turn | {"reasoning_content": parts.reasoning}
        opening, closing = self._conversation.tags[0]
        return turn | {"content": f"{opening}\n{parts.reasoning}\n{closing}\n\n{parts.answer}"}

    def _next_logits(self, tokens: list[int]) -> torch.Tensor:
        """Run the tokens that follow those whose keys and values are held."""
        pairs = enumerate(zip(self._cached, tokens[:-1], strict=False))
        known = next((place for place, (old, new) in pairs if old != new), min(len(self._cached), len(tokens) - 1))
        del self._cached[known:]
        for start in range(known, len(tokens), _PASS_TOKENS):
            (hidden,) = self._local.final_hidden(
                [Run(piece := tokens[start : start + _PASS_TOKENS], start, self._history)]
            )
            self._cached += piece
        return self._local.logits(hidden[-1:])[0]


def split_reply(text: str, conversation: Conversation, is_open: bool) -> Parts:
    """Part the reasoning from the answer. Each part only grows as the text does, so both can be streamed.

    `is_open` says that the prompt ended in an opening tag. A tag in the answer after the reasoning is only quoted.
    """
    openings, closings = ("|".join(map(re.escape, side)) for side in zip(*conversation.tags, strict=True))
    lead = ""
    if found := re.match(rf"\s*(?:{openings})", text):
        text = text[found.end() :]
    elif not is_open and not re.match(rf"\s*(?:{closings})", text):  # M3 begins so when it does not think
        # It may also begin to think later on.
        lead, _, text = text.partition(conversation.tags[0][0]) if conversation.has_tags else (text, "", "")
    reasoning, *answer = re.split(closings, text, maxsplit=1)
    return Parts(reasoning, lead + "".join(answer))


def _settled(text: str, marks: Sequence[str]) -> str:
    """The text without an end that may yet become one of the marks, or a whole character."""
    text = text.rstrip("\ufffd")
    held = (size for mark in marks for size in range(1, len(mark)) if text.endswith(mark[:size]))
    return text[: len(text) - max(held, default=0)]


def _does_not_fit(name: str, model: EvalModel) -> InputError:
    advice = f"run `m3q serve {shlex.quote(name)}`"
    if format := model.source.other_format:
        advice = f"run it in the {format} format's own server"
    elif naming_faults(model.index.family, model.index.inventory):
        advice = f"run `m3q convert {shlex.quote(name)} --target vllm-native -o served`, and then `m3q serve served`"
    return InputError(
        f"{name} ({size_text(model.index.total_bytes)}) does not fit in the free memory here. "
        f"On GPUs that hold it, {advice}."
    )
