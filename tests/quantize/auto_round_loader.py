"""Load a packed checkpoint as transformers' users do. auto-round patches transformers, so this is its own process."""

import sys

import torch
from transformers import AutoModelForCausalLM

from tests import tiny

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32, device_map="cpu")
with torch.no_grad():
    torch.save(model(input_ids=tiny.windows(2, 48, seed=6)).logits.float(), sys.argv[2])
