"""Replies from a local model. A prompt joins the batch as soon as another leaves it, so no step is spent on padding."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from m3q.eval.backends.local import LocalModel
from m3q.eval.conversation import Conversation
from m3q.eval.questions import Prompt, Reply
from m3q.models.attention import History
from m3q.models.ragged import Run

_MOST_RUNNING = {"cpu": 32, "cuda": 64}
# A step reads every expert anyway, so prompts are let in few at a time, and the replies under way ride along.
_NEW_TOKENS = {"cpu": 768, "cuda": 16_384}


@dataclass
class _Running:
    prompt: Prompt
    generator: torch.Generator
    history: History = field(default_factory=History)
    reply: list[int] = field(default_factory=list)

    def next_run(self) -> Run:
        if not self.reply:
            return Run(self.prompt.tokens, 0, self.history)
        return Run(self.reply[-1:], len(self.prompt.tokens) + len(self.reply) - 1, self.history)

    def choose(self, logits: torch.Tensor) -> int:
        if not self.prompt.temperature:
            return int(logits.argmax())
        odds, tokens = (logits / self.prompt.temperature).softmax(-1).sort(descending=True)
        odds[1:][odds.cumsum(0)[:-1] >= self.prompt.top_p] = 0
        return int(tokens[torch.multinomial(odds, 1, generator=self.generator)])


def generate(
    model: LocalModel, prompts: Sequence[Prompt], conversation: Conversation, end_tokens: Collection[int]
) -> Iterator[tuple[Prompt, Reply]]:
    waiting, running, placement = deque(prompts), list[_Running](), model.placement
    kind = placement.main.type
    while waiting or running:
        new, room = 0, placement.cache_tokens - sum(each.prompt.length for each in running)
        while waiting and len(running) < _MOST_RUNNING[kind] and new < _NEW_TOKENS[kind]:
            if running and waiting[0].length > room:
                break
            prompt = waiting.popleft()
            seed = hash((prompt.tokens, prompt.seed)) % 2**63
            running.append(_Running(prompt, torch.Generator(placement.main).manual_seed(seed)))
            new, room = new + len(prompt.tokens), room - prompt.length

        last = torch.stack([hidden[-1] for hidden in model.final_hidden([each.next_run() for each in running])])
        stepped, running = running, []
        for each, logits in zip(stepped, model.logits(last), strict=True):
            if (token := each.choose(logits)) not in end_tokens:
                each.reply.append(token)
            has_ended = token in end_tokens or _has_stopped(each, conversation)
            if has_ended or len(each.reply) == each.prompt.max_tokens:
                yield each.prompt, Reply(conversation.decode(each.reply), hit_limit=not has_ended)
            else:
                running.append(each)


def _has_stopped(running: _Running, conversation: Conversation) -> bool:
    stops = running.prompt.stops
    tail = conversation.decode(running.reply[-max((len(stop.encode()) for stop in stops), default=0) - 1 :])
    if not any(stop in tail for stop in stops):  # decoding a whole long reply at every step would be slow
        return False
    return conversation.read(running.prompt, Reply(conversation.decode(running.reply), hit_limit=True)).is_finished
