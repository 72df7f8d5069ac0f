"""Print the installed vLLM's requirements, without those that only a GPU needs."""

from importlib.metadata import requires

GPU_ONLY = (
    "apache-tvm",
    "fastsafetensors",
    "flashinfer",
    "humming",
    "instanttensor",
    "nvidia",
    "nvtx",
    "pynv",
    "quack",
    "tilelang",
    "tokenspeed",
    "torch",  # its own pin is a CUDA build, and torchvision cannot be imported beside the CPU one
)

if __name__ == "__main__":
    for requirement in requires("vllm"):
        if "extra ==" not in requirement and not requirement.lower().startswith(GPU_ONLY):
            print(requirement)
