"""MiniMax-M3.1's draft model for speculative decoding (DSpark), as far as serving memory depends on it."""

from dataclasses import dataclass
from pathlib import Path

from m3q.checkpoint.reader import CONFIG_FILE, read_config
from m3q.checkpoint.source import DRAFT_FOLDER
from m3q.errors import InputError
from m3q.formats.table import PLAIN, format_named
from m3q.models.architecture import Architecture, Config, section, size_field
from m3q.models.index import quantization_section

_CLASS = "DSparkMiniMaxDraftModel"


@dataclass(frozen=True)
class Draft:
    """It shares the model's embedding and head, and vLLM finds it by its folder's name."""

    split_bytes: int  # which tensor parallelism shares out
    kv_bytes: int  # the projections of keys and values, which it splits by whole heads
    whole_bytes: int  # which every rank holds
    kv_heads: int
    window: int  # the tokens of a request that it attends to

    @classmethod
    def beside(cls, folder: Path, model: Architecture, way_out: str) -> "Draft":
        """Read the config of the draft that comes with the checkpoint in this folder."""
        if not (path := folder / DRAFT_FOLDER / CONFIG_FILE).is_file():
            raise InputError(
                f"There is no draft model: {path} is missing. MiniMax-M3.1-Flash comes with that folder. "
                f"Put it there, or {way_out}."
            )
        try:
            return cls._of(read_config(path.parent), model)
        except InputError as error:
            raise InputError(f"The draft model in {path.parent} cannot be used. {error} Or {way_out}.") from error

    @classmethod
    def _of(cls, config: Config, model: Architecture) -> "Draft":
        text = section(config, "text_config", config)
        hidden, vocab = size_field(text, "hidden_size"), size_field(text, "vocab_size", limit=2**22)
        if config.get("architectures") != [_CLASS] or (hidden, vocab) != (model.hidden_size, model.vocab_size):
            raise InputError(f"It is no {_CLASS} of this model's sizes. Restore the model's own.")
        keys = "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim", "dspark_ffn_hidden_size"
        layers, heads, kv_heads, head_size, width = (size_field(text, key) for key in keys)
        is_mxfp8 = quantization_section(config).get("quant_method") == "mxfp8"
        scheme = format_named("mxfp8").scheme() if is_mxfp8 else PLAIN
        tapped = taps if isinstance(taps := text.get("dspark_target_layer_ids"), list) else range(layers)
        # In BF16: the projection of the model's hidden states, and the two tables of the Markov head.
        whole = len(tapped) * hidden**2 + 2 * vocab * size_field(text, "dspark_markov_rank")
        window = size_field(text, "sliding_window", model.longest_context, limit=2**30)
        split, kv = (
            layers * scheme.nbytes((rows, hidden))
            for rows in (2 * heads * head_size + 3 * width, 2 * kv_heads * head_size)
        )
        return cls(split, kv, 2 * whole, kv_heads, window)

    def weights_bytes(self, ranks: int) -> float:
        """On each of so many tensor-parallel ranks."""
        return self.split_bytes / ranks + self.kv_bytes / min(ranks, self.kv_heads) + self.whole_bytes
