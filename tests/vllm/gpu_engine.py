"""Score and continue prompts in vLLM on a GPU: `python -m tests.vllm.gpu_engine FILE CHECKPOINT FLAGS...`.

FILE holds the prompts, and is replaced by each sequence's tokens and log-probabilities, `[token, vocabulary]`, with
vLLM's counts of what it compiled and captured, and the back ends that m3q chose.
"""

import sys
from pathlib import Path

import torch

from benchmarks.vllm_decode import start
from m3q.kernels import layers

NEW_TOKENS = 24


def main(file, folder, *flags):
    llm = start(Path(folder), flags)
    from vllm import SamplingParams
    from vllm.compilation.counter import compilation_counter as counter

    everything = {"prompt_logprobs": -1, "logprobs": -1, "detokenize": False, "ignore_eos": True}
    prompts = [{"prompt_token_ids": prompt} for prompt in torch.load(file)]
    # They end one after another, so that graphs of several sizes are replayed, some with padding.
    settings = [SamplingParams(max_tokens=NEW_TOKENS + 4 * n, seed=n, **everything) for n in range(len(prompts))]
    sequences = []
    for answer in llm.generate(prompts, settings, use_tqdm=False):
        rows = answer.prompt_logprobs[1:] + answer.outputs[0].logprobs
        logprobs = torch.tensor([[row[token].logprob for token in range(len(row))] for row in rows])
        sequences.append(([*answer.prompt_token_ids, *answer.outputs[0].token_ids][:-1], logprobs))
    counts = {"graphs": counter.num_cudagraph_captured, "compiled": counter.num_inductor_compiles}
    backends = sorted({type(kernel).__module__ for kernel in layers._layers.values()})
    torch.save((sequences, counts | {"read back": counter.num_aot_artifacts_loaded}, backends), file)


if __name__ == "__main__":
    main(*sys.argv[1:])
