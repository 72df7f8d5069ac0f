"""`--tasks needle`: one fact hidden in a long text, at several depths."""

import random
import re
from collections.abc import Sequence
from typing import NamedTuple

from m3q.configs.evaluation import NEEDLE, Evaluation
from m3q.errors import InputError
from m3q.eval.conversation import Answers, Conversation, Prompt, Reply
from m3q.eval.tasks.graded import Case, Graded, Metric, pooled
from m3q.eval.text import text_tokens

CONTEXTS = {"fast": (4096, 16_384, 32_768), "slow": (1024, 4096)}
_DEPTHS = (0.5, 0.0, 1.0, 0.25, 0.75, 0.1, 0.9, 0.4, 0.6, 0.3)  # so that any first few are spread out
_PLACES = ("harbour", "orchard", "library", "observatory", "greenhouse", "lighthouse", "bakery", "foundry")
_ANSWER_TOKENS = 48
_METRIC = "found"


class _Needle(NamedTuple):
    question: str
    code: str
    prompt: Prompt


class NeedleSuite:
    metric_names = (_METRIC,)

    def __init__(self, evaluation: Evaluation, conversation: Conversation, is_slow: bool) -> None:
        self._conversation, longest = conversation, conversation.longest_context - _ANSWER_TOKENS
        self._is_chat = bool(conversation.template) and evaluation.chat is not False
        if max(evaluation.context, default=0) > conversation.longest_context:
            raise InputError(f"--context is {max(evaluation.context):,}. The model takes {longest:,} at most.")
        asked = evaluation.context or CONTEXTS["slow" if is_slow else "fast"]
        lengths = sorted({min(length, longest) for length in asked})
        paths = evaluation.text or (None,)
        text = [
            token for path in paths for token in text_tokens(path, conversation.tokenizer, lengths[-1] // len(paths))
        ]
        hay = text * (lengths[-1] // len(text) + 1)
        depths = _DEPTHS[: evaluation.limit]
        self._needles = {length: [self._hide(hay, length, depth) for depth in depths] for length in lengths}
        self.questions = [needle.prompt for needles in self._needles.values() for needle in needles]

    def grade(self, answers: Answers) -> dict[str, Graded]:
        by_length = {f"{NEEDLE}_{length}": self._graded(each, answers) for length, each in self._needles.items()}
        return {NEEDLE: pooled(list(by_length.values()), {})} | by_length

    def _hide(self, hay: Sequence[int], length: int, depth: float) -> _Needle:
        chance = random.Random(f"{length} {depth}")
        place, code = chance.choice(_PLACES), str(chance.randrange(100_000, 1_000_000))
        question = f"What is the code for the {place}?"

        def prompt(count: int) -> Prompt:
            text = self._conversation.decode(hay[:count])
            cut = text.rfind("\n", int(depth * len(text) * 0.95), int(depth * len(text))) + 1 or int(depth * len(text))
            text = f"{text[:cut]}\nThe code for the {place} is {code}.\n{text[cut:]}\n\n{question}"
            if self._is_chat:
                text = self._conversation.render([{"role": "user", "content": text}])
            else:
                text += f"\nThe code for the {place} is"
            return self._conversation.prompt(text, {"max_gen_toks": _ANSWER_TOKENS})

        # Tokens merge and split at the cuts, so a few are left spare.
        hidden = prompt(max(length - len(prompt(0).tokens) - 8, 0))
        return _Needle(f"{question} (at {depth:.0%} of {len(hidden.tokens):,} tokens)", code, hidden)

    def _graded(self, needles: list[_Needle], answers: Answers) -> Graded:
        log, cases = [], []
        for number, (question, code, prompt) in enumerate(needles):
            reply = answers[prompt]
            assert isinstance(reply, Reply)
            answer, is_finished = self._conversation.read(prompt, reply)
            row = {"doc_id": number, "doc": question, "target": code, "resps": [[answer]], "replies": [reply.text]}
            log.append(row | {"finished": [is_finished], _METRIC: code in re.findall(r"\d+", answer.replace(",", ""))})
            cases.append(Case(question, code, reply.text))
        marks = Metric.share([bool(row[_METRIC]) for row in log])
        unfinished = sum(row["finished"] == [False] for row in log)
        # A base model runs on after the code, and has answered all the same.
        unanswered = sum(row["finished"] == [False] and not row[_METRIC] for row in log)
        prompting = {"chat": self._is_chat}
        return Graded({_METRIC: marks}, cases, unfinished, log, unanswered, is_member=True, prompting=prompting)
