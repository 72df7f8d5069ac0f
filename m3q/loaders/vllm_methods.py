"""vLLM's interfaces for linears, routed experts, the head and the embedding, around the objects of `weights.py`."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader.reload import types as reload_types

from m3q.errors import InputError
from m3q.formats.table import PLAIN, plugin_suffixes
from m3q.loaders.served_model import ServedMatrix, ServedModel
from m3q.loaders.weights import EmbeddingWeights, ExpertWeights, HeadWeights, LinearWeights, Rank, VocabularyWeights
from m3q.models.roles import Kind
from m3q.models.served import ServedModule

_GATHERING = ("auto", "allgather_reducescatter")  # the only exchange that needs no kernel of vLLM's own


def method_for(layer: Any, prefix: str, model: ServedModel, check_files: Callable[[], None]) -> Any:
    if isinstance(layer, VocabParallelEmbedding):
        return _vocabulary_method(layer, prefix, model)
    module = model.modules.get(prefix)
    # vLLM's own method cannot read FP8, so it gets no part of an FP8 source's layers.
    is_ours = module and (model.is_fp8 or any(model.matrices[role].scheme != PLAIN for role in module.members))
    if isinstance(layer, RoutedExperts):
        return ExpertsMethod(layer.moe_config, model, module, check_files) if module and is_ours else None
    if isinstance(layer, LinearBase):
        return LinearMethod(model, module) if module and is_ours else UnquantizedLinearMethod()
    return None


def _vocabulary_method(layer: Any, prefix: str, model: ServedModel) -> Any:
    head, embedding = model.vocabulary.get(Kind.HEAD), model.vocabulary.get(Kind.EMBEDDING)
    if not isinstance(layer, ParallelLMHead):
        return EmbeddingMethod(model, embedding) if embedding and prefix == embedding.name else None
    # Not the config's own word: vLLM unties a head that the checkpoint stores.
    if get_current_vllm_config().model_config.hf_text_config.tie_word_embeddings and model.architecture.tied_head:
        return HeadMethod(model, embedding) if embedding else None
    return HeadMethod(model, head) if head and prefix == head.name else None


def pack_embedding(name: str, config: Any) -> None:
    """Rebuild the embedding of the model under construction with `config`, if its class gave it none, as GLM's does.

    vLLM never shows a plugin the embedding's parent. torch shows it to this hook when the parent gets its next child.
    """

    def rebuild(parent: Any, *_: Any) -> None:
        if (found := parent._modules.get(own_name)) is None:
            return
        hook.remove()
        if isinstance(found, VocabParallelEmbedding) and not isinstance(found.quant_method, EmbeddingMethod):
            sizes = found.num_embeddings, found.embedding_dim
            parent._modules[own_name] = VocabParallelEmbedding(*sizes, quant_config=config, prefix=name)

    own_name = name.rpartition(".")[2]
    hook = torch.nn.modules.module.register_module_module_registration_hook(rebuild)


def _add_placeholders(
    layer: torch.nn.Module, stems: tuple[str, ...], load: Callable[..., Any], dtypes: Mapping[str, torch.dtype]
) -> None:
    """Register an empty parameter for each suffix, since vLLM hands a tensor to the `weight_loader` of its namesake.

    vLLM logs a warning for every tensor whose type is not its parameter's.
    """
    for stem in stems:
        for suffix in plugin_suffixes():
            placeholder: Any = torch.nn.Parameter(torch.empty(0, dtype=dtypes.get(suffix)), requires_grad=False)
            placeholder.weight_loader = partial(load, suffix)
            placeholder.weight_loader.__name__ = "load"  # a reload reads it, on the way to being refused
            layer.register_parameter(stem + suffix, placeholder)


class _ReloadGuard(torch.nn.Module):
    """Refuses a reload of the weights. vLLM asks it before changing any, so the server goes on serving."""

    def validate_weight_reload(self) -> None:
        raise InputError("m3q's packed weights cannot be reloaded in place. Restart vLLM.")


if hasattr(reload_types, "WeightReloadValidator"):  # 0.33 does not ask, and is stopped at the first packed tensor
    reload_types.WeightReloadValidator.register(_ReloadGuard)


def _finish_loading(layer: torch.nn.Module, stems: tuple[str, ...]) -> None:
    """Remove the placeholders, so that code which reaches for a `weight` fails, and does not find an empty one."""
    for stem in stems:
        for suffix in plugin_suffixes():
            delattr(layer, stem + suffix)
    layer.add_module("reload_guard", _ReloadGuard())


class LinearMethod(LinearMethodBase):
    def __init__(self, model: ServedModel, module: ServedModule) -> None:
        self._model, self._module = model, module

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **_: Any,
    ) -> None:
        own = output_partition_sizes, input_size_per_partition, Rank(layer.tp_rank, layer.tp_size)
        self.weights = LinearWeights(self._model, self._module, *own, params_dtype, torch.get_default_device())
        _add_placeholders(layer, ("",), self._load, self._model.dtypes)

    def _load(self, suffix: str, param: Any, loaded_weight: torch.Tensor, shard_id: Hashable = None) -> None:
        self.weights.receive(shard_id, suffix, loaded_weight)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        self.weights.finish()
        _finish_loading(layer, ("",))

    def apply(self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self.weights(x) if bias is None else self.weights(x) + bias


class _VocabularyMethod(QuantizeMethodBase):
    _WEIGHTS: type[HeadWeights | EmbeddingWeights]

    def __init__(self, model: ServedModel, matrix: ServedMatrix) -> None:
        self._model, self._matrix = model, matrix

    def create_weights(self, layer: Any, *_: Any, params_dtype: torch.dtype, **__: Any) -> None:
        tokens = range(layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index)
        self.weights: Any = self._WEIGHTS(self._model, self._matrix, tokens, params_dtype, torch.get_default_device())
        self.recipients: list[VocabularyWeights] = [self.weights]
        _add_placeholders(layer, ("",), self._load, self._model.dtypes)

    def _load(self, suffix: str, param: Any, loaded_weight: torch.Tensor) -> None:
        for weights in self.recipients:
            weights.receive(suffix, loaded_weight)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        self.weights.finish()
        _finish_loading(layer, ("",))


class EmbeddingMethod(_VocabularyMethod):
    _WEIGHTS = EmbeddingWeights

    def embedding(self, layer: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
        return self.weights(ids)

    def apply(self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        raise InputError(f"{self._matrix.name} is packed for look-ups, and this model would multiply by it.")


class HeadMethod(_VocabularyMethod):
    _WEIGHTS = HeadWeights

    def tie_weights(self, layer: torch.nn.Module, embed_tokens: Any) -> torch.nn.Module:
        """The head takes its own copy of the embedding's codes, since the kernels read them in another order."""
        embed_tokens.quant_method.recipients.append(self.weights)
        return layer

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        logits = self.weights(x, layer.num_embeddings_per_partition)
        return logits if bias is None else logits + bias


class ExpertsMethod(FusedMoEMethodBase):
    """Runs the routed experts. Since it has no `moe_kernel`, vLLM routes, adds the shared expert, and reduces."""

    _STEMS = ("w13_", "w2_")

    def __init__(self, moe: Any, model: ServedModel, module: ServedModule, check_files: Callable[[], None]) -> None:
        super().__init__(moe)
        self._model, self._module, self._check_files = model, module, check_files

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size_per_partition: int, *_: Any) -> tuple[int, int]:
        return hidden_size, intermediate_size_per_partition

    def create_weights(self, layer: Any, params_dtype: torch.dtype, **_: Any) -> None:
        def is_on_vllms_list(expert: int) -> bool:
            return bool(layer._map_global_expert_id_to_local_expert_id(expert) >= 0)

        parallel = get_current_vllm_config().parallel_config
        if self.moe.dp_size > 1 and self.moe.use_ep and parallel.all2all_backend not in _GATHERING:
            raise InputError(f"m3q's experts cannot use {parallel.all2all_backend}. Drop --all2all-backend.")
        self.weights = ExpertWeights(
            self._model,
            self._module,
            Rank(self.moe.tp_rank, self.moe.tp_size),
            Rank(self.moe.ep_rank, self.moe.ep_size),
            params_dtype,
            torch.get_default_device(),
            is_on_vllms_list if parallel.enable_ep_weight_filter else None,
        )
        _add_placeholders(layer, self._STEMS, self._load, self._model.dtypes)

    def _load(
        self,
        suffix: str,
        param: Any,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        return self.weights.receive(expert_id, shard_id, suffix, loaded_weight)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        self._check_files()
        self.weights.finish()
        _finish_loading(layer, self._STEMS)

    def get_fused_moe_quant_config(self, layer: torch.nn.Module) -> None:
        return None

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **_: Any
    ) -> torch.Tensor:
        return self.weights(x, topk_ids, topk_weights)
