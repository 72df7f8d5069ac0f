"""Text to questions, and replies to answers. One tokenizer and template serve every model of a run."""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from m3q.data.chat import on_day
from m3q.errors import InputError
from m3q.eval.questions import Prompt, Reply
from m3q.eval.reasoning import Reading, Tags, read_reply

ANSWER_TOKENS = 256  # lm-eval's default
REASONING_TOKENS = 16_384
_COMMON_TAGS = "<think>", "</think>"
_LIMIT_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")


class Conversation:
    def __init__(
        self, tokenizer: Any, tags: Tags | None, longest_context: int, max_tokens: int | None, day: date
    ) -> None:
        """`tags` are the family's. `day` is what the template takes for today."""
        self.tokenizer, self.longest_context, self._max_tokens = tokenizer, longest_context, max_tokens
        self.template = on_day(tokenizer.get_chat_template(), day) if tokenizer.chat_template else None
        self.has_tags, self.tags = bool(tags), tuple(dict.fromkeys([tags or _COMMON_TAGS, _COMMON_TAGS]))
        self._reasons = bool(tags and (tags[1] in (self.template or "") or tags[1] in tokenizer.get_added_vocab()))
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))))
        self._rendered: dict[str, tuple[tuple[str, str], ...]] = {}

    def render(self, messages: Sequence[Mapping[str, str]], add_generation_prompt: bool = True) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                chat_template=self.template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"The chat template refuses a prompt ({error}). Use --no-chat.") from error
        self._rendered[text] = tuple((message["role"], message["content"]) for message in messages)
        return text

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        return self.tokenizer(text, add_special_tokens=add_special_tokens and not has_bos, verbose=False)["input_ids"]

    def decode(self, tokens: Sequence[int]) -> str:
        """With special tokens, since the thinking tags may be among them."""
        return self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def prompt(self, text: str, settings: Mapping[str, Any], seed: int = 0) -> Prompt:
        """`settings` are a task's `generation_kwargs`."""
        tokens, stops = tuple(self.encode(text)), settings.get("until") or ()
        is_open = text.rstrip().endswith(tuple(opening for opening, _ in self.tags))
        answer_tokens = next((int(settings[key]) for key in _LIMIT_KEYS if settings.get(key)), ANSWER_TOKENS)
        reasons = is_open or (self._reasons and text in self._rendered)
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
        return Prompt(
            tokens,
            min(budget, room),
            stops=tuple(filter(None, [stops] if isinstance(stops, str) else stops)),
            opens_reasoning=is_open,
            messages=self._rendered.get(text, ()),
            temperature=temperature,
            top_p=float(settings.get("top_p", 1.0)) if temperature else 1.0,
            seed=seed if temperature else 0,
        )

    def read(self, prompt: Prompt, reply: Reply) -> Reading:
        answer, is_finished = read_reply(prompt, reply, self.tags)
        return Reading(self._special.sub("", answer), is_finished)
