"""The end of `make demo`: what the quantized granite lost against its source, and a reply from it."""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer
from transformers.utils import logging

from benchmarks import scoring
from benchmarks.texts import MODEL, unlike_windows

QUESTION = "In two sentences, why is the sky blue?"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    checkpoint = parser.parse_args().checkpoint
    logging.disable_progress_bar()
    print("Comparing the result with its source...", flush=True)

    tokenizer, model = AutoTokenizer.from_pretrained(checkpoint), scoring.load_source(MODEL)
    windows = torch.cat([text[:1] for text in unlike_windows(tokenizer).values()])
    reference = scoring.final_hidden(model, windows)
    scoring.swap_in(model, checkpoint)
    kl = scoring.mean_kl(model, reference, scoring.final_hidden(model, windows))
    print(f"KL from the source: {kl:.3f} nats a token, on {windows.numel():,} tokens of German and Python.")

    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    reply = model.generate(**prompt, max_new_tokens=80, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    answer = tokenizer.decode(reply, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    print(f"Question: {QUESTION}\nQuantized model: {answer}")


if __name__ == "__main__":
    main()
