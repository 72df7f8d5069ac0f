"""The fused kernels of vLLM's native M3: its norm, the step from projections to caches, and sparse attention."""

import sys
from types import ModuleType, SimpleNamespace

import torch
from vllm import _custom_ops
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context

from vllm_torch_kernels.attention import attend, causal_mask, read_cache, write_cache
from vllm_torch_kernels.release import replace


def _normed(x, weight, eps):
    return torch.nn.functional.rms_norm(x.float(), x.shape[-1:], 1 + weight.float(), eps).to(x.dtype)


def _norm_forward(norm, x, residual=None, mxfp8=False):
    assert not mxfp8
    if residual is None:
        return _normed(x, norm.weight, norm.variance_epsilon)
    total = x + residual
    return _normed(total, norm.weight, norm.variance_epsilon), total


def _norm_rotate_and_store(
    qkv, q_gain, k_gain, angles, positions, heads, kv_heads, rotary_dim, eps, *sparse_arguments, **_
):
    """A row of `qkv` holds the heads of q, k and v, and in a sparse layer those of the indexer's q and k."""
    cos, sin = angles[positions, None].chunk(2, -1)

    def norm_and_rotate(part, gain):
        normed = _normed(part, gain, eps)
        first, second = normed[..., :rotary_dim].chunk(2, -1)
        part.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin, normed[..., rotary_dim:]], -1))

    q, k, v, index = qkv.unflatten(1, (-1, len(q_gain))).tensor_split(
        [heads, heads + kv_heads, heads + 2 * kv_heads], dim=1
    )
    norm_and_rotate(q, q_gain)
    norm_and_rotate(k, k_gain)
    if sparse_arguments:
        index_q_gain, index_k_gain, index_heads, slots, index_slots, cache, index_cache = sparse_arguments[:7]
        q_out, index_q_out = sparse_arguments[8:10]
        index_q, index_k = index.split([index_heads, 1], dim=1)
        norm_and_rotate(index_q, index_q_gain)
        norm_and_rotate(index_k, index_k_gain)
        write_cache(cache, slots, torch.cat([k, v], -1))
        write_cache(index_cache[:, None], index_slots, index_k)
        q_out.copy_(q.flatten(1))
        index_q_out.copy_(index_q.flatten(1))


def _visible_keys(indexer, index_q, index_keys):
    """[index head, query, key]: the past, cut down to the best-scoring blocks and the query's latest ones."""
    queries, length, size = len(index_q), index_keys.shape[1], indexer.block_size
    past = causal_mask(queries, length)
    scores = (index_q.transpose(0, 1).float() @ index_keys.float().mT).masked_fill(~past, -torch.inf)
    scores = torch.stack([block.amax(-1) for block in scores.split(size, -1)], -1)
    age = torch.arange(length - queries, length)[:, None] // size - torch.arange(scores.shape[-1])
    scores[:, (age >= 0) & (age < indexer.local_blocks)] = torch.inf
    scores[..., : indexer.init_blocks] = torch.inf
    best = scores.topk(min(indexer.topk_blocks, scores.shape[-1])).indices
    kept = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, best, True)
    return kept.repeat_interleave(size, -1)[..., :length] & past


def _block_tables(batch):
    return [blocks for phase in (batch.decode, batch.prefill) if phase for blocks in phase.block_table]


def _sparse_attention(layer, query, *rest):
    # 0.33 passes an FP8 query before these, and 0.36 the layer's name after them.
    *_, index_query, output = (argument for argument in rest if isinstance(argument, torch.Tensor))
    index_cache = layer.indexer.index_cache
    batch, index_batch = (get_forward_context().attn_metadata[name] for name in (layer.layer_name, index_cache.prefix))
    counts = [1] * batch.num_decodes + (batch.prefill.cu_seqlens_q.diff().tolist() if batch.prefill else [])
    q, index_q, out = (x.unflatten(1, (-1, layer.head_dim)).split(counts) for x in (query, index_query, output))
    tables = zip(batch.seq_lens.tolist(), _block_tables(batch), _block_tables(index_batch), strict=True)
    for request, (length, blocks, index_blocks) in enumerate(tables):
        index_keys = read_cache(index_cache.kv_cache[:, None], index_blocks, length)
        visible = _visible_keys(layer.indexer.impl, index_q[request], index_keys)
        visible = visible.repeat_interleave(layer.num_heads // len(visible), 0)
        keys, values = read_cache(layer.kv_cache, blocks, length).chunk(2, -1)
        out[request].copy_(attend(q[request], keys, values, visible, layer.scaling))
    return output


def _stand_in(name, **members):
    """A module that cannot be imported here. Any public name in it is an empty class."""

    def placeholder(member):
        if member.startswith("_"):
            raise AttributeError(member)
        return type(member, (), {})

    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(members, __getattr__=placeholder)


def _keep_index_keys_in_model_dtype(cache_class):
    """In BF16 they would choose other blocks than an F32 reference does."""
    construct = cache_class.__init__

    def in_model_dtype(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        self.dtype = self.query_dtype = get_current_vllm_config().model_config.dtype

    replace(cache_class, __init__=in_model_dtype)


def install():
    _stand_in("vllm.transformers_utils.processors.minimax_m3")  # needs torchvision
    never_fuse = SimpleNamespace(can_fuse_gemm1=lambda *_: False)
    _stand_in("vllm.models.minimax_m3.nvidia.ops", dense_gemm1_mxfp8=never_fuse)  # needs CUTLASS
    from vllm.models.minimax_m3.common.indexer import MiniMaxM3IndexerCache
    from vllm.models.minimax_m3.nvidia import model

    _keep_index_keys_in_model_dtype(MiniMaxM3IndexerCache)
    replace(_custom_ops, fused_minimax_m3_qknorm_rope_kv_insert=_norm_rotate_and_store)
    replace(model.MiniMAXGemmaRMSNorm, forward=_norm_forward)
    replace(model.MiniMaxM3SparseAttention, _run_attention=_sparse_attention)
