"""The `torch` back end: place a model's layers in memory, as many as fit, then score and generate with it."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import psutil
import torch

from m3q.errors import CheckError
from m3q.eval.backends.held import HeldLayer, can_stay_packed
from m3q.eval.conversation import Continuation, Conversation, Likelihood, Prompt, Reply
from m3q.models.index import ModelIndex
from m3q.models.model import Model, is_finite
from m3q.models.ragged import History, RaggedModel, Run
from m3q.models.roles import Kind
from m3q.models.stream import Head, compute_dtype

_USABLE = 0.85  # of free memory; the rest is for activations, and for loading a layer
_MOST_FOR_WEIGHTS = 0.9  # of that; the rest is for keys and values
LOGIT_ROWS = 256
LEAST_TEMPERATURE = 1e-5  # any lower is greedy, and dividing by it could overflow
_HELD_PASS_TOKENS = 4096
_STREAMED_PASS_NUMBERS = {"cuda": 2**31, "cpu": 2**25}  # in the activations; each pass reads the whole model
MOST_RUNNING = {"cpu": 32, "cuda": 64}
# A step reads every expert anyway, so prompts are let in few at a time, and the replies under way ride along.
_NEW_TOKENS = {"cpu": 768, "cuda": 16_384}


@dataclass(frozen=True)
class Placement:
    """Which layers stay in memory, and on which device. The rest are read again for every pass."""

    main: torch.device  # it has the head, and runs the layers that are not held
    held: dict[int, torch.device]
    is_packed: bool
    streamed_bytes: int  # read for each pass
    cache_tokens: int


def free_memory(main: torch.device, every_gpu: bool) -> dict[torch.device, int]:
    if main.type == "cpu":
        return {main: psutil.virtual_memory().available}
    devices = [torch.device("cuda", number) for number in range(torch.cuda.device_count())] if every_gpu else [main]
    return {device: torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) for device in devices}


def place(index: ModelIndex, free: Mapping[torch.device, int]) -> Placement:
    """Spread the layers over the devices. The first device is the main one."""
    main, architecture = next(iter(free)), index.architecture
    itemsize = compute_dtype(main).itemsize
    room = {device: int(_USABLE * size) for device, size in free.items()}
    room[main] -= architecture.vocab_size * architecture.hidden_size * itemsize
    # A CPU's kernel decodes a matrix for every product, so where there is room that is done once instead.
    sizes = _layer_bytes(index, itemsize, is_packed=False)
    is_packed = main.type == "cuda" or sizes.total() > _MOST_FOR_WEIGHTS * room[main]
    sizes = _layer_bytes(index, itemsize, is_packed)
    held = _spread(sizes, room)

    token_bytes: Counter[torch.device] = Counter()
    for layer, size in sizes.items():
        token_bytes[held.get(layer, main)] += sum(architecture.cached_numbers(layer)) * itemsize
        room[held.get(layer, main)] -= size * (layer in held)
    stored = ((role.layer, weight) for role, weight in index.inventory.weights.items() if role.layer is not None)
    streamed = sum(index.bytes_of(weight) for layer, weight in stored if layer not in held)
    return Placement(main, held, is_packed, streamed, min(room[device] // size for device, size in token_bytes.items()))


def _layer_bytes(index: ModelIndex, itemsize: int, is_packed: bool) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for role, stored in index.inventory.weights.items():
        if role.layer is not None:
            stays_packed = is_packed and can_stay_packed(stored.scheme) and role.kind is not Kind.INDEXER
            sizes[role.layer] += index.bytes_of(stored) if stays_packed else math.prod(stored.shape) * itemsize
    return sizes


def _spread(sizes: Counter[int], room: Mapping[torch.device, int]) -> dict[int, torch.device]:
    from accelerate import infer_auto_device_map

    stand_in = torch.nn.ModuleList(torch.nn.Module() for _ in sizes)
    for layer, module in enumerate(stand_in):
        module.register_buffer("weights", torch.empty(sizes[layer], dtype=torch.uint8, device="meta"))
    # An even share, so that every device keeps room for its layers' keys and values.
    share = sizes.total() // len(room) + 2 * max(sizes.values())
    by_key = {device.index if device.type == "cuda" else "cpu": device for device in room}
    limits = {key: max(min(int(_MOST_FOR_WEIGHTS * room[device]), share), 0) for key, device in by_key.items()}
    found = infer_auto_device_map(stand_in, limits, clean_result=False, offload_buffers=True)
    return {int(name.partition(".")[0]): by_key[key] for name, key in found.items() if key in by_key}


class LocalModel:
    def __init__(self, model: Model, placement: Placement) -> None:
        self.placement, self._held = placement, dict[int, HeldLayer]()
        self._ragged = RaggedModel(model, placement.main, compute_dtype(placement.main))

    @cached_property
    def _head(self) -> Head:
        return self._ragged.head()

    def final_hidden(self, runs: Sequence[Run]) -> list[torch.Tensor]:
        """Run all layers, and return the last one's `[tokens, hidden]` output for each run."""
        hidden, placement = self._ragged.begin(runs), self.placement
        for index in range(self._ragged.model.architecture.layers):
            device = placement.held.get(index, placement.main)
            with _made_current(device):
                if index in placement.held and index not in self._held:
                    self._held[index] = HeldLayer(self._ragged.layer(index, device), placement.is_packed)
                hidden = (self._held.get(index) or self._ragged.layer(index))(hidden.to(device))
        return list(hidden[:, 0].to(placement.main).split([len(run.tokens) for run in runs]))

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        if not is_finite(logits := self._head(hidden)):
            folder = self._ragged.model.checkpoint.folder
            raise CheckError(f"{folder} gives NaN or infinite logits. Do not serve it; `m3q verify` may say why.")
        return logits

    def score(self, continuations: Sequence[Continuation]) -> Iterator[tuple[Continuation, Likelihood]]:
        # The options of a multiple-choice question often differ only in their last token, which is never run.
        by_input = defaultdict(list)
        for continuation in continuations:
            by_input[continuation.tokens[:-1]].append(continuation)
        for inputs in self._passes(list(by_input)):
            for tokens, hidden in zip(inputs, self.final_hidden([Run(tokens) for tokens in inputs]), strict=True):
                yield from ((each, self._likelihood(each, hidden)) for each in by_input[tokens])

    def _passes(self, inputs: list[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
        streamed = _STREAMED_PASS_NUMBERS[self.placement.main.type] // self._ragged.model.architecture.hidden_size
        most, taken, count = streamed if self.placement.streamed_bytes else _HELD_PASS_TOKENS, [], 0
        for tokens in inputs:
            taken.append(tokens)
            if (count := count + len(tokens)) >= most:
                yield taken
                taken, count = [], 0
        if taken:
            yield taken

    def _likelihood(self, continuation: Continuation, hidden: torch.Tensor) -> Likelihood:
        first, total, is_greedy = len(hidden) - continuation.scored, 0.0, True
        wanted = torch.tensor(continuation.tokens[first + 1 :], dtype=torch.int64, device=hidden.device)
        for rows, tokens in zip(hidden[first:].split(LOGIT_ROWS), wanted.split(LOGIT_ROWS), strict=True):
            logprobs = self.logits(rows).log_softmax(-1)
            total += logprobs.gather(1, tokens[:, None]).sum().item()
            is_greedy &= torch.equal(logprobs.argmax(-1), tokens)
        return Likelihood(total, is_greedy)


def _made_current(device: torch.device) -> AbstractContextManager[Any]:
    """Make a GPU the current one, since that is where the kernels launch."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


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
        if self.prompt.temperature < LEAST_TEMPERATURE:
            return int(logits.argmax())
        odds, tokens = (logits / self.prompt.temperature).softmax(-1).sort(descending=True)
        odds[1:][odds.cumsum(0)[:-1] >= self.prompt.top_p] = 0
        return int(tokens[torch.multinomial(odds, 1, generator=self.generator)])


def generate(
    model: LocalModel, prompts: Sequence[Prompt], conversation: Conversation, end_tokens: Collection[int]
) -> Iterator[tuple[Prompt, Reply]]:
    """Reply to the prompts with continuous batching: one joins as soon as another leaves, so nothing is padded."""
    waiting, running, placement = deque(prompts), list[_Running](), model.placement
    kind = placement.main.type
    while waiting or running:
        new, room = 0, placement.cache_tokens - sum(each.prompt.length for each in running)
        while waiting and len(running) < MOST_RUNNING[kind] and new < _NEW_TOKENS[kind]:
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
