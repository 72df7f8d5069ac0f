"""The model that lm-eval sees. It turns requests into questions, and looks their answers up."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from m3q.eval.conversation import Conversation
from m3q.eval.questions import Answers, Continuation, Likelihood, Question, Reply

_ROLLING_WINDOW = 8192  # a whole context of MiniMax's would be a million tokens


class Adapter(TemplateLM):
    def __init__(self, conversation: Conversation, answers: Answers | None = None) -> None:
        """With no answers it only notes the questions."""
        super().__init__()
        self._conversation, self._answers = conversation, answers
        self.asked: list[Question] = []
        self.replies: dict[int, list[tuple[str, bool]]] = {}  # by a request's id: each text, and whether it is finished

    tokenizer_name = "m3q"

    @property
    def eot_token_id(self) -> int:
        return self._conversation.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        bos = self._conversation.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else bos

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self._conversation.render(chat_history, add_generation_prompt)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._conversation.encode(string, add_special_tokens is not False)

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = True) -> list[Likelihood]:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[Likelihood]:
        return [self._likelihood(context, continuation) for _, context, continuation in requests]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = True) -> list[float]:
        def total(text: str) -> float:
            length = min(self._conversation.longest_context - 2, _ROLLING_WINDOW)
            windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, length, context_len=1)
            return sum(self._likelihood(*make_disjoint_window(window)).logprob for window in windows)

        return [total(*request.args) for request in requests]

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = True) -> list[str]:
        answers, repeats = [], Counter[int]()
        for request in requests:
            text, settings = request.args
            prompt = self._conversation.prompt(text, settings, seed=repeats[id(request)])
            repeats[id(request)] += 1
            reply = self._ask(prompt, Reply("", hit_limit=False))
            answer, is_finished = self._conversation.read(prompt, reply)
            self.replies.setdefault(id(request), []).append((reply.text, is_finished))
            answers.append(answer)
        return answers

    def _likelihood(self, context: list[int], continuation: list[int]) -> Likelihood:
        tokens = tuple(context + continuation)[1 - self._conversation.longest_context :]
        question = Continuation(tokens, min(len(continuation), len(tokens) - 1))
        return self._ask(question, Likelihood(0.0, is_greedy=False))

    def _ask(self, question: Question, blank: Any) -> Any:
        self.asked.append(question)
        return blank if self._answers is None else self._answers[question]
