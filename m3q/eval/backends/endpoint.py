"""JSON requests to a server, with bounded retries. No message holds the key, nor the secret parts of the address."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import requests

from m3q.errors import InputError

PAUSES = (1.0, 2.0, 4.0, 8.0)  # seconds between the attempts
_LONGEST_PAUSE = 60
_CONNECT_SECONDS = 10
_PASSING = frozenset({408, 409, 429, 500, 502, 503, 504})
_CHAT = "/chat/completions"
_ADVICE = {
    400: "If the server's context is too short, lower --max-tokens",
    **dict.fromkeys((401, 403), "Check M3Q_API_KEY (M3Q_REFERENCE_API_KEY for the reference), or OPENAI_API_KEY"),
    404: f"Check the address and the model's name. For a server that takes only chats, end the address in {_CHAT}",
}


@dataclass(frozen=True)
class Endpoint:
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
        """With no user, password or query."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def request(self, route: str, body: Mapping[str, Any] | None = None, *, retries: bool = True) -> Any:
        parts = urlsplit(self.url)
        base = parts.path.rstrip("/").removesuffix(_CHAT).removesuffix("/completions") or "/v1"
        url, headers = parts._replace(path=base + route).geturl(), {"Authorization": f"Bearer {self.key}"}
        for pause in (*(PAUSES if retries else ()), None):
            advice = "Check the address and the server"
            try:
                with requests.Session() as session:
                    session.trust_env = parts.hostname not in ("127.0.0.1", "localhost", "::1")  # no proxy for those
                    response = session.request(
                        "GET" if body is None else "POST",
                        url,
                        json=body,
                        headers=headers if self.key else {},
                        timeout=(_CONNECT_SECONDS, self.timeout),
                        allow_redirects=False,
                    )
                if response.status_code == 200:
                    return response.json()
                fault = f"answered HTTP {response.status_code}: {self._without_secrets(response.text):.300}"
                if response.status_code not in _PASSING:
                    advice = _ADVICE.get(response.status_code, advice)
                    break
                if pause and (asked := response.headers.get("Retry-After", "")).isdecimal():
                    pause = min(int(asked), _LONGEST_PAUSE)
            except requests.Timeout:
                fault = f"did not answer within --timeout {self.timeout:g} s"
            except requests.RequestException as error:  # its text repeats the address
                fault = f"cannot be reached, or sent no JSON ({type(error).__name__})"
            time.sleep(pause or 0)
        raise InputError(f"{self.address} {fault.strip().rstrip('.')}. {advice}. Finished samples are kept.")

    def _without_secrets(self, text: str) -> str:
        parts = urlsplit(self.url)
        for secret in filter(None, (self.key, parts.password, parts.query)):
            text = text.replace(secret, "...")
        return text
