"""What the model runner needs around the model: laying out a batch, and sampling. No speculative decoding."""

from itertools import pairwise

import torch
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform

from vllm_torch_kernels.release import cpu_ops, replace


def _requests(rows, starts):
    """Each request's row in the runner's tables, and the slice of the batch that holds its tokens."""
    return zip(rows.tolist(), (slice(*ends) for ends in pairwise(starts.tolist())), strict=False)


def _fill_slots(table, slots, rows, starts, positions, block_size, enabled=True, padding=-1):
    slots.fill_(padding)
    for row, span in _requests(rows, starts) if enabled else ():
        slots[span] = table[row, positions[span] // block_size] * block_size + positions[span] % block_size


def _fill_slots_in_batch_order(starts, positions, table, slots, block_size):
    _fill_slots(table, slots, torch.arange(len(starts) - 1), starts, positions, block_size)


def _sample(logits, seed):
    return torch.multinomial(logits.softmax(-1), 1, generator=torch.Generator().manual_seed(seed))[0]


def _sample_each(logits, seeds):
    return torch.stack([_sample(row, seed) for row, seed in zip(logits, seeds.tolist(), strict=True)])


def _sample_at_temperature(logits, rows, temperatures, seeds, positions, divide, *_):
    def token(row_logits, row, position):
        if temperatures[row] == 0:
            return row_logits.argmax()
        return _sample(row_logits / temperatures[row] if divide else row_logits, hash((int(seeds[row]), position)))

    return torch.stack(list(map(token, logits, rows.tolist(), positions.tolist())))


def _gather_tables(table, gathered, rows, block_counts, _padded_rows):
    for place, row in enumerate(rows.tolist()):
        gathered[place, : block_counts[row]] = table[row, : block_counts[row]]


def _fill_prompt_tokens(batch_ids, _lookahead, rows, starts, all_ids, prompt_lengths, computed):
    for row, span in _requests(rows, starts):
        if computed[row] < prompt_lengths[row]:
            batch_ids[span] = all_ids[row, computed[row] :][: span.stop - span.start]


def _fill_sampled_tokens(batch_ids, rows, last_sampled, starts, lengths, prompt_lengths, *_):
    """Returns where in the batch each request's next token is predicted."""
    for place, (row, span) in enumerate(_requests(rows, starts)):
        if lengths[place] > prompt_lengths[row]:
            batch_ids[span.stop - 1] = last_sampled[row].item()
    return starts[1 : len(rows) + 1].long() - 1


def _fill_positions(rows, starts, computed, positions, lengths):
    lengths.zero_()
    for place, (row, span) in enumerate(_requests(rows, starts)):
        lengths[place] = computed[row] + span.stop - span.start
        positions[span] = torch.arange(computed[row], lengths[place])


def _following_tokens(count, starts, rows, computed, all_ids):
    following = torch.zeros(count, dtype=torch.int64)
    for row, span in _requests(rows, starts):
        following[span] = all_ids[row, computed[row] + 1 :][: span.stop - span.start]
    return following


def _record_step(rows, computed, last_sampled, histogram, sampled, sampled_counts, _rejected, starts, all_ids, totals):
    for place, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        if starts is not None:
            computed[row] += starts[place + 1] - starts[place]
        if sampled_counts[place]:
            token = int(sampled[place, 0])
            last_sampled[row] = all_ids[row, totals[row]] = token
            totals[row] += 1
            if histogram is not None:
                histogram[row, token] += 1


def install():
    compiled = torch.ops._C
    compiled.init_cpu_memory_env = lambda nodes: None
    compiled.compute_slot_mapping_kernel_impl = _fill_slots_in_batch_order
    compiled.greedy_argmax = lambda logits: logits.argmax(-1)
    compiled.fused_gumbel_argmax = _sample_each
    if hasattr(CpuPlatform, "uses_standalone_cpu_model_runner"):
        # From 0.35, x86 needs a CPU build of Triton. Other processors get a runner that needs only the ops below.
        replace(CpuPlatform, get_cpu_architecture=classmethod(lambda cls: CpuArchEnum.OTHER))
        replace(
            cpu_ops,
            combine_sampled_and_draft_tokens_cpu=_fill_sampled_tokens,
            compute_slot_mapping_cpu=_fill_slots,
            gather_block_table_cpu=_gather_tables,
            get_prompt_logprobs_token_ids_cpu=_following_tokens,
            gumbel_sample_cpu=_sample_at_temperature,
            post_update_cpu=_record_step,
            prepare_pos_seq_lens_cpu=_fill_positions,
            prepare_prefill_inputs_cpu=_fill_prompt_tokens,
        )
