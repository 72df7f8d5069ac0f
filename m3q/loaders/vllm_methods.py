"""vLLM's interfaces for linear layers and routed experts, around the objects of `weights.py`."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.model_loader.reload import types as reload_types

from m3q.errors import InputError
from m3q.formats.table import PLAIN, plugin_suffixes
from m3q.loaders.served_model import ServedModel
from m3q.loaders.weights import ExpertWeights, LinearWeights, Rank
from m3q.models.served import ServedModule

_GATHERING = ("auto", "allgather_reducescatter")  # the only exchange that needs no kernel of vLLM's own


def method_for(layer: Any, prefix: str, model: ServedModel, check_files: Callable[[], None]) -> Any:
    module = model.modules.get(prefix)
    # vLLM's own method cannot read FP8, so it gets no part of an FP8 source's layers.
    is_ours = module and (model.is_fp8 or any(model.matrices[role].scheme != PLAIN for role in module.members))
    if isinstance(layer, RoutedExperts):
        return ExpertsMethod(layer.moe_config, model, module, check_files) if module and is_ours else None
    if isinstance(layer, LinearBase):
        return LinearMethod(model, module) if module and is_ours else UnquantizedLinearMethod()
    return None


def _add_placeholders(layer: torch.nn.Module, stems: tuple[str, ...], load: Callable[..., Any]) -> None:
    """Register an empty parameter for each suffix, since vLLM hands a tensor to the `weight_loader` of its namesake."""
    for stem in stems:
        for suffix in plugin_suffixes():
            placeholder: Any = torch.nn.Parameter(torch.empty(0), requires_grad=False)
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
        _add_placeholders(layer, ("",), self._load)

    def _load(self, suffix: str, param: Any, loaded_weight: torch.Tensor, shard_id: Hashable = None) -> None:
        self.weights.receive(shard_id, suffix, loaded_weight)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        self.weights.finish()
        _finish_loading(layer, ("",))

    def apply(self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self.weights(x) if bias is None else self.weights(x) + bias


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
        _add_placeholders(layer, self._STEMS, self._load)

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
