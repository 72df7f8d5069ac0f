"""The `api` back end: a server that speaks OpenAI's protocol."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any

from m3q.errors import InputError
from m3q.eval.backends.endpoint import Endpoint
from m3q.eval.conversation import Conversation
from m3q.eval.questions import Answer, Continuation, Likelihood, Prompt, Question, Reply

_AT_ONCE = 32
_MOST_STOPS = 4  # the protocol's limit; the others are applied to the reply


def served_name(endpoint: Endpoint, given: str | None, flag: str) -> str:
    """Asking for it also shows, before any long work, that the server is there and takes the key."""
    if given:
        return given
    match endpoint.request("/models"):
        case {"data": [{"id": str(name)}]}:
            return name
    raise InputError(f"{endpoint.address} does not list exactly one model. Name the one to use with {flag}.")


def _is_plain_chat(question: Question) -> bool:
    return isinstance(question, Prompt) and bool(question.messages) and question.messages[-1][0] != "assistant"


@dataclass(frozen=True)
class Api:
    endpoint: Endpoint
    model: str
    conversation: Conversation

    def require_able(self, questions: Sequence[Question]) -> None:
        if self.endpoint.is_chat and not all(map(_is_plain_chat, questions)):
            raise InputError(
                f"{self.endpoint.address} takes only chats, and these tasks need log-likelihoods, plain prompts or "
                "replies that are begun for the model. Give the address that ends in /v1."
            )

    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[Question, Answer]]:
        failures: list[InputError] = []

        def ask(question: Question) -> tuple[Question, Answer] | None:
            try:
                return None if failures else (question, self._ask(question))
            except InputError as error:
                failures.append(error)  # and the requests under way still finish, to be kept
                return None

        with ThreadPool(_AT_ONCE) as pool:  # its threads, unlike an executor's, do not hold up Ctrl-C
            yield from filter(None, pool.imap_unordered(ask, questions))
        if failures:
            raise failures[0]

    def _ask(self, question: Question) -> Answer:
        try:
            return self._reply(question) if isinstance(question, Prompt) else self._likelihood(question)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{self.endpoint.address} answered in another form than OpenAI's ({type(error).__name__}). "
                "Log-likelihood tasks need a server that supports `echo` with `logprobs`."
            ) from error

    def _choice(self, route: str, **body: Any) -> dict[str, Any]:
        return self.endpoint.request(route, {"model": self.model, **body})["choices"][0]

    def _reply(self, prompt: Prompt) -> Reply:
        body: dict[str, Any] = {key: getattr(prompt, key) for key in ("max_tokens", "temperature", "top_p", "seed")}
        if self.endpoint.is_chat:
            messages = [{"role": role, "content": content} for role, content in prompt.messages]
            choice = self._choice("/chat/completions", messages=messages, **body)
            hit_limit = choice["finish_reason"] == "length"
            return Reply(self._joined(prompt, choice["message"], hit_limit), hit_limit)
        if self.conversation.has_tags:
            body["skip_special_tokens"] = False
        elif prompt.stops and not (prompt.messages or prompt.opens_reasoning):  # a server would stop inside reasoning
            body["stop"] = prompt.stops[:_MOST_STOPS]
        choice = self._choice("/completions", prompt=prompt.tokens, **body)
        return Reply("" + choice["text"], choice["finish_reason"] == "length")

    def _joined(self, prompt: Prompt, message: dict[str, Any], hit_limit: bool) -> str:
        """The text that the model wrote, from the parts that a server's reasoning parser made of it."""
        thought, content = message.get("reasoning") or message.get("reasoning_content"), message.get("content") or ""
        opening, closing = self.conversation.tags[0]
        if thought:
            return opening + thought + (closing + content if content else "")
        has_tag = any(tag in content for pair in self.conversation.tags for tag in pair)
        # Content with no tag is an answer whose reasoning was withheld, or else reasoning that was cut short. The
        # fields do not tell which: with no parser at all, vLLM still sends `reasoning: null`.
        return closing + content if prompt.opens_reasoning and content and not (has_tag or hit_limit) else content

    def _likelihood(self, continuation: Continuation) -> Likelihood:
        tokens = continuation.tokens
        found = self._choice("/completions", prompt=tokens, max_tokens=1, temperature=0, echo=True, logprobs=1)
        scored = slice(len(tokens) - continuation.scored, len(tokens))
        own, best = (found["logprobs"][key][scored] for key in ("token_logprobs", "top_logprobs"))
        if len(own) != continuation.scored:
            raise ValueError("the prompt was not echoed")
        return Likelihood(sum(own), all(value >= max(top.values()) for value, top in zip(own, best, strict=True)))
