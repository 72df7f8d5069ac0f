"""The `api` back end: a server that speaks OpenAI's protocol. No message holds a key or an address's secrets."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import requests
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt

from m3q.errors import InputError
from m3q.eval.conversation import Answer, Continuation, Conversation, Likelihood, Prompt, Question, Reply

PAUSES = (1.0, 2.0, 4.0, 8.0)  # seconds between the attempts
_LONGEST_PAUSE = 60
_CONNECT_SECONDS = 10
_PASSING = frozenset({408, 409, 429, 500, 502, 503, 504})
_MAY_BLAME_THE_REQUEST = frozenset({200, 400, 422, 500})
_INTERRUPTED = ("abort", "error", None)  # reasons to finish that say nothing of the model
_OPENAI = re.compile(r"(?:[a-z]+\.)?api\.openai\.com(?::443)?")
_LOOPBACK = ("127.0.0.1", "localhost", "::1", "0.0.0.0")
_CHAT = "/chat/completions"
_ADVICE = {
    400: "If the server's context is too short, lower --max-tokens",
    **dict.fromkeys(
        (401, 403), "Set M3Q_API_KEY, or M3Q_REFERENCE_API_KEY for the reference. OPENAI_API_KEY goes only to OpenAI"
    ),
    404: f"Check the address and the model's name. For a server that takes only chats, end the address in {_CHAT}",
}
_AT_ONCE = 32
_MOST_STOPS = 4  # the protocol's limit; the others are applied to the reply


def key_for(url: str, variable: str) -> str | None:
    """The key in this environment variable, or for OpenAI's own host OPENAI_API_KEY."""
    scheme, _, rest = url.lower().partition("://")
    is_openai = scheme == "https" and _OPENAI.fullmatch(rest.partition("/")[0])
    key = os.environ.get(variable) or (os.environ.get("OPENAI_API_KEY") if is_openai else None)
    return key and key.strip()


@dataclass
class _RequestError(Exception):
    fault: str
    advice: str = "Check the address and the server"
    is_passing: bool = True
    pause: int | None = None  # the seconds that the server asks for


def _pause(state: RetryCallState) -> float:
    asked = getattr(state.outcome and state.outcome.exception(), "pause", None)
    return PAUSES[min(state.attempt_number, len(PAUSES)) - 1] if asked is None else min(asked, _LONGEST_PAUSE)


@dataclass(frozen=True)
class Endpoint:
    """Sends JSON requests to a server, with bounded retries."""

    url: str = field(repr=False)
    key: str | None = field(repr=False)
    timeout: float

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            is_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_address = False
        if not is_address:
            raise InputError("A server's address must look like http://HOST:8000/v1.")
        if self.key and not (self.key.isascii() and self.key.isprintable()):
            raise InputError("The API key holds a line break or another odd character. Set it again.")

    @property
    def is_chat(self) -> bool:
        return urlsplit(self.url).path.rstrip("/").endswith(_CHAT)

    @property
    def address(self) -> str:
        """The address without its user, password or query."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    @property
    def server(self) -> tuple[str, int, str, str]:
        """The host, port, base path and query, alike for all spellings of one server's address."""
        parts = urlsplit(self.url)
        host = _LOOPBACK[0] if parts.hostname in _LOOPBACK else str(parts.hostname)
        base = parts.path.rstrip("/").removesuffix(_CHAT).removesuffix("/completions") or "/v1"
        return host, parts.port or (443 if parts.scheme == "https" else 80), base, parts.query

    def request(self, route: str, body: Mapping[str, Any] | None = None, *, retries: bool = True) -> Any:
        retrying = Retrying(
            retry=retry_if_exception(lambda error: isinstance(error, _RequestError) and error.is_passing),
            stop=stop_after_attempt(1 + len(PAUSES) * retries),
            wait=_pause,
            reraise=True,
        )
        try:
            return retrying(self._attempt, route, body)
        except _RequestError as error:
            fault = error.fault.strip().rstrip(".")
            raise InputError(f"{self.address} {fault}. {error.advice}. Finished samples are kept.") from None

    def _attempt(self, route: str, body: Mapping[str, Any] | None) -> Any:
        host, _, base, _ = self.server
        try:
            with requests.Session() as session:
                session.trust_env = host not in _LOOPBACK  # no proxy for those
                response = session.request(
                    "GET" if body is None else "POST",
                    urlsplit(self.url)._replace(path=base + route).geturl(),
                    json=body,
                    headers={"Authorization": f"Bearer {self.key}"} if self.key else {},
                    timeout=(_CONNECT_SECONDS, self.timeout),
                    allow_redirects=False,
                )
            found = response.json() if response.status_code == 200 else None
            # Some hosts refuse with a status of 200, and an error where the choices would be.
            if found is None or (body and isinstance(found, dict) and not found.get("choices")):
                raise self._refusal(response, body or {})
        except requests.Timeout:
            raise _RequestError(f"did not answer within --timeout {self.timeout:g} s") from None
        except requests.RequestException as error:  # its text repeats the address
            raise _RequestError(f"cannot be reached, or sent no JSON ({type(error).__name__})") from None
        match found:  # a server that is stopped or paused cuts its replies off, with a status of 200
            case {"choices": [{"finish_reason": reason}, *_]} if reason in _INTERRUPTED:
                raise _RequestError(f"broke a reply off (finish_reason: {reason})", "Check the server's log")
        return found

    def _refusal(self, response: requests.Response, body: Mapping[str, Any]) -> _RequestError:
        status, asked = response.status_code, response.headers.get("Retry-After", "")
        fault = f"answered HTTP {status}: {self._without_secrets(response.text):.300}"
        advice = _ADVICE.get(status, _RequestError.advice)
        if "temperature" in body and status in _MAY_BLAME_THE_REQUEST:
            sent, way_out = f"a temperature of {body['temperature']:g}", "set another with --temperature"
            if "temperature" in response.text.lower():
                return _RequestError(fault, f"It seems to refuse {sent}: {way_out}", is_passing=False)
            if not body["temperature"]:
                advice += f". If it refuses {sent}, {way_out}"
        return _RequestError(fault, advice, status in _PASSING, int(asked) if asked.isdecimal() else None)

    def _without_secrets(self, text: str) -> str:
        parts = urlsplit(self.url)
        values = [value for _, value in parse_qsl(parts.query) if len(value) >= 8]
        for secret in filter(None, (self.key, parts.password, parts.query, *values)):
            text = text.replace(secret, "...")
        return text


def served_name(endpoint: Endpoint, given: str | None, flag: str) -> str:
    """The model's name on the server. Asking for it shows, before any long work, that the server is there."""
    if given:
        return given
    match endpoint.request("/models"):
        case {"data": [{"id": str(name)}]}:
            return name
    raise InputError(f"{endpoint.address} does not list exactly one model. Name the one to use with {flag}.")


@dataclass(frozen=True)
class Api:
    endpoint: Endpoint
    model: str
    conversation: Conversation

    def require_able(self, questions: Sequence[Question]) -> None:
        if self.endpoint.is_chat and not all(isinstance(each, Prompt) and each.is_plain_chat for each in questions):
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
            hit_limit = choice["finish_reason"] != "stop"
            return Reply(self._joined(prompt, choice["message"], hit_limit), hit_limit)
        if self.conversation.has_tags:
            body["skip_special_tokens"] = False
        elif prompt.stops and not (prompt.messages or prompt.opens_reasoning):  # a server would stop inside reasoning
            body["stop"] = prompt.stops[:_MOST_STOPS]
        choice = self._choice("/completions", prompt=prompt.tokens, **body)
        return Reply("" + choice["text"], choice["finish_reason"] != "stop")

    def _joined(self, prompt: Prompt, message: dict[str, Any], hit_limit: bool) -> str:
        """The text that the model wrote, from the parts that a server's reasoning parser made of it."""
        thought, content = message.get("reasoning") or message.get("reasoning_content"), message.get("content") or ""
        opening, closing = self.conversation.tags[0]
        if thought:  # a closing tag that it quotes must not end it
            return opening + thought.replace(closing, "") + (closing + content if content else "")
        has_tag = any(tag in content for pair in self.conversation.tags for tag in pair)
        # Content with no tag is an answer whose reasoning was withheld, or else reasoning that was cut short. The
        # fields do not tell which: with no parser at all, vLLM still sends `reasoning: null`.
        return closing + content if prompt.opens_reasoning and content and not (has_tag or hit_limit) else content

    def _likelihood(self, continuation: Continuation) -> Likelihood:
        tokens = continuation.tokens
        # A temperature of 1 leaves the log-probabilities as they are, and every server takes it.
        found = self._choice("/completions", prompt=tokens, max_tokens=1, temperature=1, echo=True, logprobs=1)
        scored = slice(len(tokens) - continuation.scored, len(tokens))
        own, best = (found["logprobs"][key][scored] for key in ("token_logprobs", "top_logprobs"))
        if len(own) != continuation.scored:
            raise ValueError("the prompt was not echoed")
        return Likelihood(sum(own), all(value >= max(top.values()) for value, top in zip(own, best, strict=True)))
