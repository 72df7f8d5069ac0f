"""`quant_method: autoround_mixed`, as vLLM sees it. It is pickled to the workers, so it holds only plain data."""

from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from m3q.configs.quantization import AUTO_ROUND, MIXED
from m3q.errors import InputError

if TYPE_CHECKING:
    from m3q.loaders.served_model import ServedModel


# These fill or copy a model's parameters, and packed weights are not parameters.
_PARAMETER_LOADERS = (
    *("dummy", "sharded_state", "runai_streamer_sharded", "tensorizer"),
    *("ipc_cache", "model_share", "modelexpress"),
)


def _refuse_unsupported(config: Any) -> None:
    """Raise for options that vLLM would ignore on packed layers, or fail on only after loading them."""
    offload, load_format = config.offload_config, config.load_config.load_format
    smaller = "and make the model fit with `m3q quantize --gpus`"
    if config.lora_config:
        raise InputError(
            "m3q's packed layers take no adapter. Drop --enable-lora, and merge it with `m3q quantize --lora`."
        )
    if offload.uva.cpu_offload_gb:
        raise InputError(f"m3q's packed weights stay on the GPU. Drop --cpu-offload-gb, {smaller}.")
    if offload.prefetch.offload_group_size:
        raise InputError(f"m3q's packed weights stay on the GPU. Drop --offload-group-size, {smaller}.")
    if load_format in _PARAMETER_LOADERS:
        raise InputError(f"{load_format} cannot fill m3q's packed layers. Drop --load-format.")
    if config.weight_transfer_config:
        raise InputError("m3q's packed weights cannot be reloaded in place. Drop --weight-transfer-config.")


class MixedConfig(QuantizationConfig):
    def __init__(self, section: dict[str, Any] | None = None) -> None:
        super().__init__()
        self._section = section or {}
        self._model_config: dict[str, Any] = {}
        self._model: ServedModel | None = None
        self._unchecked: tuple[str, str | None] | None = None

    @classmethod
    def get_name(cls) -> str:
        return MIXED

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        """Keep every tensor. vLLM's own mapper drops GPTQ's order of inputs unread, and it has to be checked."""
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "MixedConfig":
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        if user_quant == MIXED:
            return MIXED
        if hf_quant_cfg.get("quant_method") != AUTO_ROUND:
            return None
        from m3q.loaders.served_model import claims

        return MIXED if claims(hf_quant_cfg, getattr(hf_config, "model_type", None)) else None

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        """Note the model's config and check its files. vLLM calls this before it starts any worker."""
        self._model_config = hf_config.to_dict() | {"quantization_config": self._section}
        self._unchecked = model_name, revision
        self.check_files()

    def check_files(self) -> None:
        """Check the shards' headers once, as soon as they are here: a hub model's arrive only as it loads."""
        from m3q.loaders.served_model import check_if_present

        if self._unchecked and check_if_present(*self._unchecked, self._model_config):
            self._unchecked = None

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.config import get_current_vllm_config
        from vllm.model_executor.layers.attention import Attention
        from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

        from m3q.loaders.served_model import SETTINGS_KEY, ServedModel
        from m3q.loaders.vllm_methods import method_for, pack_embedding
        from m3q.models.roles import Kind

        config = get_current_vllm_config()
        if self._model is None:
            _refuse_unsupported(config)
            extra = config.additional_config
            self._model = ServedModel.of(
                self._model_config, extra.get(SETTINGS_KEY) if isinstance(extra, dict) else None
            )
            if embedding := self._model.vocabulary.get(Kind.EMBEDDING):
                pack_embedding(embedding.name, self)
            if self._model.source_formats:
                # vLLM keys its compiled graphs by its settings, which hold a plan's path and not its widths.
                extra[f"{SETTINGS_KEY}_schemes"] = self._model.fingerprint
        # A draft's layers are built with this config too, under names that do not tell them from a model's own.
        draft = config.speculative_config
        if self._model.is_fp8 and draft and draft.method == "mtp" and draft.model == config.model_config.model:
            raise InputError("m3q does not round an FP8 draft model on load. Drop --speculative-config.")
        if isinstance(layer, Attention):  # stored scales need a parameter to go to, whatever the cache's type
            method = BaseKVCacheMethod(self)
            if layer.kv_cache_dtype != "fp8_e5m2":
                return method
            method.create_weights(layer)  # vLLM refuses the method for E5M2, whose range needs no scales
            return None
        return method_for(layer, prefix, self._model, self.check_files)
