"""What the checks found."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from m3q.errors import InputError

CONVERT = "Run `m3q convert --target vllm-native`."


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)  # the server would refuse it, or talk nonsense
    warnings: list[str] = field(default_factory=list)
    plugin_reason: str | None = None  # why stock vLLM cannot serve it

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Record a refusal as a problem, so that the other checks go on."""
        try:
            yield
        except InputError as error:
            if str(error) not in self.problems:
                self.problems.append(str(error))
