"""llama.cpp on the granite yardstick: quantize only the routed experts, with an importance matrix.

It takes `convert_hf_to_gguf.py` and `llama-quantize` from PATH. `benchmarks.yardstick score` scores the files.
"""

import argparse
import subprocess
from pathlib import Path

import gguf
import torch
from transformers import AutoTokenizer

from benchmarks.texts import MODEL, calibration_windows
from m3q.checkpoint.source import Source
from m3q.models.model import Model
from m3q.models.stream import StreamedModel

PARTS = ("gate", "up", "down")
MIXES = {"IQ3_S-XXS": ("IQ3_XXS", "IQ3_S", "IQ3_S")}  # 3.31 bits, where no single type lies
DENSE_KEPT = ("--token-embedding-type", "bf16", "--tensor-type", "attn_=bf16")


@torch.no_grad()
def importance(model: Model, windows: torch.Tensor) -> dict[str, torch.Tensor]:
    """What `llama-imatrix` collects: for each expert, its inputs' summed squares and its count of tokens.

    That program takes text, and this takes the very tokens that m3q calibrates on.
    """
    stream = StreamedModel(model, windows.shape[1], torch.device("cpu"), torch.bfloat16)
    hidden, tensors = stream.embed(windows), {}
    for index in range(model.architecture.layers):
        layer, outer, inner = stream.layer(index), [], []
        dispatch = layer.run_without_experts(hidden)
        added = torch.zeros(dispatch.inputs.shape)
        for (_, expert), (tokens, _, weights) in zip(layer.experts(), dispatch.assignments, strict=True):
            inputs = dispatch.inputs[tokens]
            intermediate = model.architecture.activation(inputs @ expert.gate_up.T)
            added.index_add_(0, tokens, (intermediate @ expert.down.T) * weights)
            outer.append(inputs.float().square_().sum(0))
            inner.append(intermediate.float().square_().sum(0))
        hidden += added.view_as(hidden)
        for part, sums in zip(PARTS, (outer, outer, inner), strict=True):
            name = f"blk.{index}.ffn_{part}_exps.weight"
            tensors[f"{name}.in_sum2"] = torch.stack(sums)
            tensors[f"{name}.counts"] = torch.tensor(dispatch.token_counts()).float()[:, None]
    return tensors


def write_importance(path: Path, source: Source, data: Path) -> None:
    windows = calibration_windows(AutoTokenizer.from_pretrained(MODEL), data)
    writer = gguf.GGUFWriter(path, "granitemoe")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["yardstick"])
    writer.add_uint32("imatrix.chunk_count", len(windows))
    writer.add_uint32("imatrix.chunk_size", windows.shape[1])
    for name, tensor in importance(Model.load(source), windows).items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("types", nargs="*", help=f"of the experts, such as IQ2_S or IQ4_XS; or {', '.join(MIXES)}")
    parser.add_argument("--data", type=Path, required=True, help="folder with WikiText-2 and GSM8K")
    parser.add_argument("--output", type=Path, required=True, help="folder for TYPE.gguf; earlier steps are reused")
    args = parser.parse_args()
    source, whole, matrix = Source.locate(MODEL), args.output / "BF16.gguf", args.output / "imatrix.gguf"
    args.output.mkdir(parents=True, exist_ok=True)
    if not whole.exists():
        source.download()
        subprocess.run(["convert_hf_to_gguf.py", source.folder, "--outtype", "bf16", "--outfile", whole], check=True)
    if not matrix.exists():
        write_importance(matrix, source, args.data)
    for name in args.types:
        kinds = zip(PARTS, MIXES.get(name, [name] * len(PARTS)), strict=True)
        experts = [word for part, kind in kinds for word in ("--tensor-type", f"ffn_{part}_exps={kind}")]
        # Q8_0 reaches no tensor, but with an unquantized type here the program ignores --tensor-type.
        files = whole, args.output / f"{name}.gguf", "Q8_0", str(torch.get_num_threads())
        subprocess.run(["llama-quantize", "--imatrix", matrix, *DENSE_KEPT, *experts, *files], check=True)


if __name__ == "__main__":
    main()
