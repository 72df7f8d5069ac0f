"""Peak memory of drawing calibration windows from a 100 MB file and from a 1 GB one, in each format. Linux only."""

import json
import random
import re
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from m3q.data import load_calibration

SIZES = {"100MB": 10**8, "1GB": 10**9}
# The start of the file, a row, and its end.
LAYOUTS = {
    "txt": ("", "{}\n\n", ""),
    "jsonl": ("", '{{"messages": [{{"role": "user", "content": "{}"}}]}}\n', ""),
    "json": ("[", '{{"text": "{}"}},', '{"text": "end"}]'),
    "csv": ("id,text\n", "1,{}\n", ""),
}


class ByteTokenizer:
    """transformers would bring torch, whose own memory would hide a difference."""

    bos_token_id, eos_token_id = None, 0

    def __call__(self, text: str, **_: object) -> dict[str, list]:
        return {"input_ids": list(text.encode()), "offset_mapping": [(at, at + 1) for at in range(len(text))]}


def write(path: Path, size: int) -> None:
    draws, letters = random.Random(0), string.ascii_lowercase + " " * 6
    texts = ["".join(draws.choices(letters, k=draws.randrange(200, 3800))) for _ in range(1000)]
    repeats = round(size / sum(map(len, texts)))
    if path.suffix == ".parquet":
        import pyarrow.parquet

        table = pyarrow.table({"text": pyarrow.chunked_array([pyarrow.array(texts)] * repeats)})
        # One row group, which is the hard case.
        pyarrow.parquet.write_table(table, path, len(table), use_dictionary=False, compression="none")
        return
    start, row, end = LAYOUTS[path.suffix[1:]]
    with path.open("w") as file:
        file.writelines([start, *["".join(map(row.format, texts))] * repeats, end])


def measure(path: str) -> dict[str, float]:
    shape = {"samples": 128, "seq_len": 2048, "default_samples": 0, "default_seq_len": 0}
    found = load_calibration([path], load_tokenizer=ByteTokenizer, vocab_size=256, seed=0, say=lambda _: None, **shape)
    assert found.windows.shape == (128, 2048)
    # Unlike ru_maxrss, this does not start from the parent's peak.
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return {"peak_mb": round(peak / 1e6, 1), "cpu_s": round(time.process_time(), 1)}


def main() -> None:
    for suffix in (*LAYOUTS, "parquet"):
        figures = {}
        for label, size in SIZES.items():
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder, f"rows.{suffix}"), size)
                figures[label] = json.loads(subprocess.check_output([sys.executable, "-m", __spec__.name, path]))
        print(json.dumps({"format": suffix, **figures}), flush=True)


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1]))) if sys.argv[1:] else main()
