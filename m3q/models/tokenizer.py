"""A checkpoint's tokenizer, with none of the checkpoint's own code run."""

from pathlib import Path
from typing import Any

from m3q.errors import InputError

_ADVICE = "Copy the model's tokenizer files there, or give --calib rows of input_ids."


def load_tokenizer(folder: Path, advice: str = _ADVICE) -> Any:
    from transformers import AutoTokenizer

    # Without these files transformers builds an empty tokenizer and raises nothing.
    if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
        raise InputError(f"{folder} has no tokenizer.json. {advice}")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exception
        raise InputError(f"The tokenizer in {folder} does not load ({error}). {advice}") from error
