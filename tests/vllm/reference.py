"""What vLLM's answers are held against: transformers, in F32."""

import torch

from tests import tiny

# Ten of the tiny M3's attention blocks, of which a query sees two, and more than one page of vLLM's cache.
PROMPT = tiny.windows(1, 160, seed=7)[0].tolist()
TOLERANCE = 1e-4


@torch.no_grad()
def logprobs(folder, token_ids=PROMPT):
    return tiny.load(folder)(input_ids=torch.tensor([token_ids]), use_cache=False).logits[0].log_softmax(-1)


def assert_matches(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=TOLERANCE)
