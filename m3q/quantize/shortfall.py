"""What to tell a user whose budget is too small."""

from dataclasses import replace

from m3q.configs.budget import Cache
from m3q.configs.gpus import GIB
from m3q.configs.plan import AUTO
from m3q.configs.units import size_text
from m3q.models.memory import larger_counts
from m3q.quantize.budget import Problem


def shortfall(problem: Problem) -> str:
    """Say by how much the model misses its budget, and which changes would make it fit."""
    build, budget, ways = problem.at(problem.bits), problem.budget, []

    def helps(**changes: object) -> bool:
        changed = replace(problem, budget=replace(budget, **changes))  # type: ignore[arg-type]
        return changed.fits(changed.at(problem.bits))

    if problem.most_bits and problem.most_bits < problem.bits and not problem.is_settled:
        ways.append(f"--bits {problem.most_bits:g}")
    if not problem.has_auto_dense_bits and not problem.file.dense_bits:
        choices = [AUTO, 4] if problem.dense_bits > 4 else []
        ways += [f"--dense-bits {choice}" for choice in choices if helps(dense_bits=choice)][:1]
    share, gpus = problem.share(build), problem.gpus
    if not share or not gpus or share.spare_bytes >= 0:
        fault = f"takes {size_text(build.total_bytes)}, over --size {size_text(budget.size or 0)}"
        ways.append(f"--size {size_text(build.total_bytes, up=True).replace(' ', '')}")
    else:
        fault = f"is {-share.spare_bytes / GIB:.1f} GiB too large for each of {gpus}"
        if (context := share.cache_tokens // problem.load.concurrency // 128 * 128) and helps(context=context):
            ways.append(f"--context {context}")
        if gpus.has_fp8 and helps(cache=Cache.FP8, indexer_cache=None):
            ways.append("--cache fp8")
        more = (replace(problem, gpus=replace(gpus, count=count)) for count in larger_counts(gpus.count))
        usable = (each for each in more if not each.draft or each.layout(build).pipeline == 1)
        if enough := next((each.gpus for each in usable if each.fits(build)), None):
            ways.append(str(enough))
    advice = f"It would fit with {', or '.join(ways)}." if ways else "It needs GPUs with more memory."
    return f"At {problem.bits:.4g} bits the model {fault}. {advice}"
