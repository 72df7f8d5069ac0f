"""How vLLM is to split a model over GPUs."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from m3q.configs.scheme import PLAIN
from m3q.models.roles import DOWN
from m3q.sizing.build import Build

_KERNEL_STEP = 128
_GPU_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)


def larger_counts(count: int) -> list[int]:
    """The usual numbers of GPUs above `count`."""
    return [each for each in _GPU_COUNTS if each > count]


@dataclass(frozen=True)
class Layout:
    tensor: int
    pipeline: int
    keeps_experts_whole: bool

    @classmethod
    def choose(cls, build: Build, count: int, has_plugin: bool) -> "Layout":
        """As much tensor parallelism as the shapes allow, and a pipeline for the rest."""
        architecture = build.model.architecture
        heads, kv_heads, shapes = architecture.heads, architecture.kv_heads, architecture.layer_shapes
        split = {
            (shapes[role][1], build.others.get(role, PLAIN).group_size or 1)
            for role in shapes
            if role.part in ("o", DOWN)
        }

        def works(ranks: int) -> bool:
            shares_heads = not heads % ranks and not (kv_heads % ranks and ranks % kv_heads)
            cuts_no_group = all(not columns % (ranks * group) for columns, group in split)
            return not count % ranks and shares_heads and (ranks == 1 or cuts_no_group)

        tensor = max(filter(works, range(1, count + 1)))
        # The plugin can split experts unevenly, but whole experts are then faster.
        unit = _KERNEL_STEP if has_plugin else build.experts.group_size or 1
        return cls(tensor, count // tensor, tensor > 1 and bool(architecture.expert_width % (unit * tensor)))

    @property
    def options(self) -> list[tuple[str, ...]]:
        sizes = {"--tensor-parallel-size": self.tensor, "--pipeline-parallel-size": self.pipeline}
        options: list[tuple[str, ...]] = [(flag, str(size)) for flag, size in sizes.items() if size > 1]
        return options + ([("--enable-expert-parallel",)] if self.keeps_experts_whole else [])

    def stages(self, layers: int) -> list[range]:
        """vLLM's own rule: spare layers go to the stages before the last, from the back."""
        each, spare = divmod(layers, self.pipeline)
        counts = (each + (self.pipeline - 1 - spare <= stage < self.pipeline - 1) for stage in range(self.pipeline))
        return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]
