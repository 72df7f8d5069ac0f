"""Render a chat template in a child process, where its time and memory are limited.

Jinja's sandbox limits neither, and one expression such as `'a' * 10**11` cannot be interrupted from inside. The child
runs this file by its path, and imports only Jinja. Its environment is the one that transformers gives a template.
"""

import atexit
import json
import re
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

CPU_SECONDS = 2
MEMORY_BYTES = 1 << 30
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")  # it only marks text
_LOCK = threading.Lock()


class TemplateRefusal(Exception):
    """The template raised an error for these messages."""


class TemplateFault(Exception):
    """The template does not parse, or passes a limit. The message continues "The chat template ..."."""


def render(template: str, variables: dict[str, Any]) -> str:
    request = json.dumps([template, variables], default=str) + "\n"
    with _LOCK:
        child = _child()
        try:
            child.stdin.write(request)
            child.stdin.flush()
            outcome, text = json.loads(child.stdout.readline())
        except BaseException as error:  # after an interrupt too, its next answer would be to this request
            stop()
            if not isinstance(error, OSError | ValueError):
                raise
            if child.returncode == -signal.SIGPROF:
                raise TemplateFault(f"runs for more than the limit of {CPU_SECONDS} seconds") from None
            raise TemplateFault(f"ended the process that ran it, with status {child.returncode}") from None
    if outcome == "text":
        return text
    raise TemplateFault(text) if outcome == "fault" else TemplateRefusal(text)


@cache
def _child() -> Any:
    pipe = subprocess.PIPE
    return subprocess.Popen(
        [sys.executable, "-P", __file__], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True
    )


@atexit.register
def stop() -> None:
    """End the child, which otherwise waits for more work until this process ends."""
    if _child.cache_info().currsize:
        with suppress(OSError), _child() as child:
            child.kill()
        _child.cache_clear()


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, **options)


@cache
def _compiled(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _tojson
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form)
    )
    return environment.from_string(_GENERATION_TAG.sub(r"\1with", template))


def _answer(request: str) -> tuple[str, str]:
    template, variables = json.loads(request)
    compiled = None
    try:
        compiled = _compiled(template)
        text = compiled.render(variables)
    except MemoryError:
        return "fault", f"takes more than the limit of {MEMORY_BYTES >> 30} GiB of memory"
    except Exception as error:  # a template is a program, and may raise anything
        if compiled is None:
            return "fault", f"does not parse ({error})"
        if isinstance(error, RecursionError | OverflowError):
            return "fault", f"loops past Jinja's limits ({error})"
        return "refusal", str(error)[:500]
    if len(text) > (most := 100_000 + 10 * len(request)):
        return "fault", f"writes more than the limit of {most:,} characters for one chat"
    return "text", text


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(ValueError, OSError):  # a lower limit is in force, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    for request in sys.stdin:
        # The signal ends the process. It counts CPU time, so a busy machine refuses no sound template.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        print(json.dumps(_answer(request)), flush=True)


if __name__ == "__main__":
    _serve()
