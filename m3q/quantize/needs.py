"""What a tuning run takes of disk and memory. These are estimates, from the config alone."""

from dataclasses import dataclass

from m3q.configs.recipe import Engine, Preset
from m3q.models.architecture import Architecture
from m3q.models.layer import READ_AHEAD

# Experts are tuned in groups of this size, counted in the elements of each one's largest Hessian: 4 for M3.
_GROUP_ELEMENTS = 160_000_000
# On a CPU, small groups reuse their memory instead of faulting it in. Each block of rows sweeps the columns again,
# and that overhead is for the whole group, so more blocks call for larger ones.
_CPU_GROUP_ELEMENTS_PER_ROW_BLOCK = 2**21
_BYTES_PER_GROUP_ELEMENT = 48
_BYTES_PER_HESSIAN_ELEMENT = 16
_AUTO_ROUND_BYTES_PER_WEIGHT = 18
_UNCOUNTED_FILES = 1.02  # a draft model, the tokenizer and the shards' headers


def experts_at_once(hidden_size: int, expert_width: int, elements: int = _GROUP_ELEMENTS) -> int:
    return max(elements // max(hidden_size, 2 * expert_width) ** 2, 1)


def stream_names(preset: Preset, engine: Engine, is_watched: bool = False) -> tuple[str, ...]:
    """The calibration activations that are carried from layer to layer."""
    if preset.tuning is None:
        return ("quantized",) if is_watched else ()
    return ("quantized", "source") if engine is Engine.AUTO_ROUND or preset.tuning.corrects_drift else ("quantized",)


@dataclass(frozen=True)
class Needs:
    architecture: Architecture
    preset: Preset
    engine: Engine
    streams: int
    tokens: int
    itemsize: int
    batch_factor: int = 1  # of the experts' format

    @property
    def _activations(self) -> int:
        return self.tokens * self.architecture.hidden_size * self.itemsize

    def disk(self, output_bytes: int, measured_tokens: int, is_measured: bool = False) -> int:
        """The bytes of disk at the peak, which comes either while measuring or as the last layer is written."""
        hidden, layers = self.architecture.hidden_size, self.architecture.layers
        peak = round(output_bytes * _UNCOUNTED_FILES) + 2 * self.streams * self._activations
        if measured_tokens and not is_measured:
            inputs = (layers + 2) * measured_tokens * hidden * self.itemsize
            peak = max(peak, inputs + 4 * self.architecture.vocab_size * hidden)
        return peak + (layers * hidden**2 * 4 if measured_tokens else 0)  # the output Hessians

    def working(self, group: int) -> int:
        """The bytes of device memory with so many experts at once."""
        architecture = self.architecture
        tuner = group * max(architecture.hidden_size, 2 * architecture.expert_width) ** 2 * _BYTES_PER_GROUP_ELEMENT
        tuner += architecture.hidden_size**2 * _BYTES_PER_HESSIAN_ELEMENT
        tuner += READ_AHEAD * architecture.layer_expert_weights // architecture.experts * self.itemsize
        if self.engine is Engine.AUTO_ROUND:
            tuner = architecture.layer_expert_weights * _AUTO_ROUND_BYTES_PER_WEIGHT
        head = architecture.vocab_size * architecture.hidden_size * self.itemsize
        # The source's stream leaves the device before the experts are tuned.
        held = (2 + self.streams) * self._activations
        return max(held + head, min(held, 3 * self._activations) + tuner)

    def host(self, output_bytes: int, beside_gpu: bool) -> int:
        """Beyond `working`."""
        return 2 * output_bytes // self.architecture.layers + (self.streams + 2 * beside_gpu) * self._activations

    def group_within(self, memory: float, *, on_cpu: bool = False) -> int:
        """How many experts to tune at once in this memory: at least one."""
        architecture, tuning = self.architecture, self.preset.tuning
        elements = _CPU_GROUP_ELEMENTS_PER_ROW_BLOCK * tuning.row_blocks if on_cpu and tuning else _GROUP_ELEMENTS
        usual = experts_at_once(architecture.hidden_size, architecture.expert_width, elements)
        best = min(usual * self.batch_factor, architecture.experts)
        sizes = range(best if tuning else 1, 1, -1)
        return next((size for size in sizes if self.working(size) <= memory), 1)
