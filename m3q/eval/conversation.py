"""Turn text into token-level questions for a model, and its replies into answers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

from m3q.data.chat import TemplateRefusal, apply_template, on_day
from m3q.errors import InputError

ANSWER_TOKENS = 256  # lm-eval's default
REASONING_TOKENS = 16_384
_COMMON_TAGS = "<think>", "</think>"
_GAP = re.compile(r"\A(?:\s*\n)?(?: (?! ))?")  # after the reasoning; the indentation of code is no part of it
_LIMIT_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")

Tags = tuple[str, str]
Messages = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]
    max_tokens: int
    stops: tuple[str, ...] = ()
    opens_reasoning: bool = False  # it ends in the opening tag
    messages: Messages = ()  # the roles and texts that the template was applied to
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    @property
    def length(self) -> int:
        return len(self.tokens) + self.max_tokens

    @property
    def is_plain_chat(self) -> bool:
        return _asks_for_a_turn(self.messages)


@dataclass(frozen=True)
class Continuation:
    tokens: tuple[int, ...]
    scored: int  # how many of the last tokens

    @property
    def length(self) -> int:
        return len(self.tokens) + 1


class Reply(NamedTuple):
    text: str  # as it came, with any reasoning, and perhaps past a stop string
    hit_limit: bool  # or was cut off in another way


class Likelihood(NamedTuple):
    logprob: float
    is_greedy: bool


Question = Prompt | Continuation
Answer = Reply | Likelihood
Answers = Mapping[Question, Answer]


class Reading(NamedTuple):
    answer: str
    is_finished: bool


class Conversation:
    """A reference's tokenizer and chat template, which serve every model that is compared with it."""

    def __init__(
        self,
        tokenizer: Any,
        tags: Tags | None,
        longest_context: int,
        max_tokens: int | None,
        day: date,
        temperature: float | None = None,
        seed: int = 0,
    ) -> None:
        """`tags` are the family's. `day` is what the template takes for today. `temperature` replaces a task's."""
        self._temperature, self._seed = temperature, seed
        self.tokenizer, self.longest_context, self._max_tokens = tokenizer, longest_context, max_tokens
        self.template = on_day(tokenizer.get_chat_template(), day) if tokenizer.chat_template else None
        self.has_tags, self.tags = bool(tags), tuple(dict.fromkeys([tags or _COMMON_TAGS, _COMMON_TAGS]))
        self.reasons = bool(tags and (tags[1] in (self.template or "") or tags[1] in tokenizer.get_added_vocab()))
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))))
        self._rendered: dict[str, Messages] = {}

    def render(
        self, messages: Sequence[Mapping[str, str]], add_generation_prompt: bool = True, advice: str = "Use --no-chat."
    ) -> str:
        try:
            text = apply_template(
                self.tokenizer,
                self.template or "{{ raise_exception('there is none') }}",
                messages,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
            )
        except TemplateRefusal as error:
            raise InputError(f"The chat template refuses a prompt ({error}). {advice}") from error
        self._rendered[text] = tuple((message["role"], message["content"]) for message in messages)
        return text

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        return self.tokenizer(text, add_special_tokens=add_special_tokens and not has_bos, verbose=False)["input_ids"]

    def decode(self, tokens: Sequence[int]) -> str:
        """Decode with special tokens kept, since the thinking tags may be among them."""
        return self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def without_special_tokens(self, text: str) -> str:
        return self._special.sub("", text)

    def prompt(self, text: str, settings: Mapping[str, Any], repeat: int = 0) -> Prompt:
        """Tokenize a request. `settings` are a task's `generation_kwargs`. Each `repeat` is sampled anew."""
        tokens, stops = tuple(self.encode(text)), settings.get("until") or ()
        is_open = text.rstrip().endswith(tuple(opening for opening, _ in self.tags))
        answer_tokens = next((int(settings[key]) for key in _LIMIT_KEYS if settings.get(key)), ANSWER_TOKENS)
        messages = self._rendered.get(text, ())
        is_closed = text.rstrip().endswith(tuple(closing for _, closing in self.tags))
        reasons = is_open or (self.reasons and _asks_for_a_turn(messages) and not is_closed)
        budget, room = (
            self._max_tokens or answer_tokens + REASONING_TOKENS * reasons,
            self.longest_context - len(tokens),
        )
        if room < 1:
            raise InputError(
                f"A prompt has {len(tokens):,} tokens, and the model takes {self.longest_context:,} with its reply. "
                "Use a lower --num-fewshot or --context."
            )
        samples = settings.get("do_sample", bool(settings.get("temperature")))
        temperature = float(settings.get("temperature", 1.0)) if samples else 0.0
        temperature = temperature if self._temperature is None else float(self._temperature)
        return Prompt(
            tokens,
            min(budget, room),
            stops=tuple(filter(None, [stops] if isinstance(stops, str) else stops)),
            opens_reasoning=is_open,
            messages=messages,
            temperature=temperature,
            top_p=float(settings.get("top_p", 1.0)) if temperature else 1.0,
            seed=self._seed + repeat if temperature else 0,
        )

    def read(self, prompt: Prompt, reply: Reply) -> Reading:
        """Find the answer. Stop strings count only after the reasoning, and reasoning that never ends holds none."""
        text = self._without_reasoning(prompt, reply)
        if text is None:
            return Reading("", is_finished=False)
        stop = min((text.index(stop) for stop in prompt.stops if stop in text), default=None)
        return Reading(self.without_special_tokens(text[:stop]), stop is not None or not reply.hit_limit)

    def _without_reasoning(self, prompt: Prompt, reply: Reply) -> str | None:
        text, lead, (opening, closing) = reply.text, "", self.tags[0]
        closings = [closing for _, closing in self.tags]
        if not text.lstrip().startswith(tuple(opening for opening, _ in self.tags)):
            before = re.split(f"{re.escape(opening)}|{re.escape(closing)}", text, maxsplit=1)[0]
            # Only the family's own tags count further in, and in a plain prompt's reply only before any stop string.
            may_reason = prompt.is_plain_chat or not (prompt.messages or any(stop in before for stop in prompt.stops))
            if prompt.opens_reasoning:
                text = opening + text
            elif self.has_tags and may_reason and before != text:
                # M3 decides for itself whether to think, and when. A server's own template may have opened the block.
                lead, text = (
                    (before, text[len(before) :]) if text.startswith(opening, len(before)) else ("", opening + text)
                )
        while True:  # blocks may follow each other, and M3 begins with a bare closing tag when it does not think
            start = text.lstrip()
            if closer := next((closing for opening, closing in self.tags if start.startswith(opening)), None):
                # A hosted M3 mixes its tags with <think>. In reasoning that was cut off, another tag is only quoted.
                closers = [closer] if reply.hit_limit else [closer, *closings]
                if not (closer := next((tag for tag in closers if tag in start), None)):
                    return None
            elif not (closer := next((tag for tag in closings if start.startswith(tag)), None)):
                return (lead if lead.strip() else "") + text
            text = _GAP.sub("", start.partition(closer)[2])


def _asks_for_a_turn(messages: Messages) -> bool:
    """Whether the model starts a new turn: not so for a plain prompt, or a reply that the task begins."""
    return bool(messages) and messages[-1][0] != "assistant"
