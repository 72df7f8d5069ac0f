"""Find the answer in a reply that may begin with reasoning."""

from collections.abc import Sequence
from typing import NamedTuple

from m3q.eval.questions import Prompt, Reply

Tags = tuple[str, str]


class Reading(NamedTuple):
    answer: str
    is_finished: bool


def read_reply(prompt: Prompt, reply: Reply, known_tags: Sequence[Tags]) -> Reading:
    """Stop strings count only after the reasoning. Reasoning that never ends holds no answer."""
    text = _after_reasoning(reply.text, prompt.opens_reasoning, known_tags)
    if text is None:
        return Reading("", is_finished=False)
    stop = min((text.index(stop) for stop in prompt.stops if stop in text), default=None)
    return Reading(text[:stop], stop is not None or not reply.hit_limit)


def _after_reasoning(text: str, is_open: bool, known_tags: Sequence[Tags]) -> str | None:
    for opening, closing in known_tags:
        thought, closed, answer = text.partition(closing)
        if closed and (is_open or opening not in thought or thought.lstrip().startswith(opening)):
            return answer.lstrip()
    return None if is_open or text.lstrip().startswith(tuple(opening for opening, _ in known_tags)) else text
