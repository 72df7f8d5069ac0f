"""Real vLLM on a CPU, in F32. It is imported once, and each checkpoint is loaded in a fork of this process.

For `vllm serve`, start it with ENVIRONMENT and the flags that ENGINE_ARGUMENTS spell; the kernels install themselves.
"""

import atexit
import functools
import gc
import multiprocessing
import os
import pickle
import tempfile
import traceback
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch

if not find_spec("vllm_torch_kernels"):
    pytest.skip("needs vLLM and its CPU kernels; run `make test-vllm`", allow_module_level=True)

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # Each data-parallel rank wants a NUMA node of its own unless this is set. 1 would also demand bound threads.
    "VLLM_CPU_SIM_MULTI_NUMA": "0",
    "VLLM_DISABLED_KERNELS": "CPUWNA16LinearKernel",  # a compiled one, which would come before its stand-in
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
ENGINE_ARGUMENTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kv_cache_memory_bytes": 2**23,
    "max_model_len": 512,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 96,  # less than a prompt, so that later chunks read the caches
    "max_logprobs": -1,
    "language_model_only": True,
}
TIMEOUT_SECONDS = 600
WITHOUT_M3Q = {"VLLM_PLUGINS": "torch_kernels"}


def every_release(*arguments):
    """A case that the oldest release runs too, since it meets code of vLLM's that no other such case does."""
    return pytest.param(*arguments, marks=pytest.mark.every_release)


class VllmError(Exception):
    """vLLM raised or died. The message is its traceback."""


@functools.cache
def _import_once():
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CONFIGURE_LOGGING="0")
    gc.disable()
    with patch.dict(os.environ, WITHOUT_M3Q):  # each fork decides whether it has m3q's plugin
        import_module("vllm.entrypoints.llm")
        import_module("vllm.plugins").load_general_plugins()
    # What every fork would otherwise do for itself.
    for module in ("v1.worker.cpu_worker", "model_executor.models.minimax_m2", "model_executor.models.granitemoe"):
        import_module(f"vllm.{module}")
    platform = import_module("vllm.platforms").current_platform
    platform.register_triton_kernel_overrides()  # searches every loaded module: half the cost of a case
    platform.register_triton_kernel_overrides = lambda: None
    # vLLM inspects a model class in a new interpreter, to keep CUDA out of this one. That is a whole import more.
    import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda inspect: inspect()
    gc.freeze()  # or every collection, here and in the forks, would walk through all that was imported
    gc.enable()
    atexit.register(gc.unfreeze)  # Triton reports frozen objects as leaks


def model_interfaces():
    _import_once()
    return import_module("vllm.model_executor.models.interfaces")


def _forking_executor():
    """vLLM's own executor, forking its workers as it does on GPUs. On a CPU each would import everything again.

    The tests of `m3q serve` still start new interpreters, to which the plugin's config is pickled.
    """
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    class Forking(MultiprocExecutor):
        def _init_executor(self):
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
            super()._init_executor()

    return Forking


def _load_and_run(job, folder, plugin, engine_arguments, reply):
    from vllm import LLM

    if plugin:
        entry_points(group="vllm.general_plugins")["m3q"].load()()
    else:
        os.environ.update(WITHOUT_M3Q)
    if any(engine_arguments.get(f"{way}_parallel_size", 1) > 1 for way in ("tensor", "pipeline")):
        engine_arguments = engine_arguments | {"distributed_executor_backend": _forking_executor()}
    # `torch.empty` then holds NaN, so a parameter that nothing was loaded into cannot be right by luck.
    torch.use_deterministic_algorithms(True)
    try:
        with tempfile.TemporaryDirectory() as os.environ["VLLM_CACHE_ROOT"]:
            result = job(LLM(str(folder), **ENGINE_ARGUMENTS | engine_arguments))
    except Exception:
        result = VllmError(traceback.format_exc())
    reply.send_bytes(pickle.dumps(result))  # `send` would pass tensors as handles that die with this process


def with_vllm(job, folder, plugin=True, **engine_arguments):
    """`job(llm)`, for a `vllm.LLM` on the folder, with m3q's plugin or without."""
    _import_once()
    inbox, reply = multiprocessing.Pipe(duplex=False)
    fork = multiprocessing.get_context("fork").Process(
        target=_load_and_run, args=(job, folder, plugin, engine_arguments, reply)
    )
    fork.start()
    reply.close()
    try:
        result = pickle.loads(inbox.recv_bytes()) if inbox.poll(TIMEOUT_SECONDS) else VllmError("timed out")
        fork.join(timeout=10)  # time to stop its workers
    except EOFError:
        result = VllmError("died without a traceback")
    finally:
        fork.kill()
        fork.join()
    if isinstance(result, VllmError):
        raise result
    return result


def logprobs_from(llm, token_ids):
    """[token, vocabulary]. Row `i` is the prediction after `token_ids[i]`."""
    from vllm import SamplingParams

    everything = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=-1, logprobs=-1, detokenize=False)
    (answer,) = llm.generate({"prompt_token_ids": token_ids}, everything, use_tqdm=False)
    rows = answer.prompt_logprobs[1:] + answer.outputs[0].logprobs
    return torch.tensor([[row[token].logprob for token in range(len(row))] for row in rows])


def prompt_logprobs(folder, token_ids, **engine_arguments):
    return with_vllm(lambda llm: logprobs_from(llm, token_ids), folder, **engine_arguments)


def stock_logprobs(folder, token_ids, **engine_arguments):
    return prompt_logprobs(folder, token_ids, plugin=False, **engine_arguments)


def parsed_by_vllm(words):
    """The arguments of `vllm serve`, by its own parser and its own checks of them."""
    _import_once()
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, command = FlexibleArgumentParser(), ServeSubcommand()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    command.validate(parsed := parser.parse_args(["serve", *words]))
    assert not parsed.tool_call_parser or parsed.tool_call_parser in ToolParserManager.list_registered()
    assert not parsed.reasoning_parser or parsed.reasoning_parser in ReasoningParserManager.list_registered()
    return vars(parsed)
