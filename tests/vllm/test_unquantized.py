"""The harness itself: with nothing quantized, vLLM and transformers agree, and damage shows."""

import json

import pytest

from tests.vllm import engine, reference
from tests.vllm.reference import PROMPT, TOLERANCE, assert_matches

FAMILIES = ["m2", "m3", "granite"]


@pytest.mark.parametrize("family", FAMILIES)
def test_prompt_and_batched_generation_match_transformers(trained, family):
    prompts = [PROMPT[:126], PROMPT[100:]]  # the first crosses into a new page of the cache as it grows

    def score_and_generate(llm):
        from vllm import SamplingParams

        greedy = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=0)
        scored = engine.logprobs_from(llm, PROMPT)
        answers = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
        return scored, [(answer.outputs[0].token_ids, answer.outputs[0].cumulative_logprob) for answer in answers]

    scored, generated = engine.with_vllm(score_and_generate, trained(family))

    assert_matches(scored, reference.logprobs(trained(family)))
    for prompt, (token_ids, total) in zip(prompts, generated, strict=True):
        best = reference.logprobs(trained(family), prompt + token_ids)[len(prompt) - 1 : -1].max(-1)
        assert token_ids == best.indices.tolist()
        assert total == pytest.approx(best.values.sum().item(), abs=TOLERANCE)


def test_text_only_m3_class_matches_transformers(trained, editable):
    def keep_the_language_model(tensors):
        for name in list(tensors):
            tensor = tensors.pop(name)
            if name.startswith("language_model."):
                tensors[name.removeprefix("language_model.")] = tensor

    folder = editable("m3", keep_the_language_model, architectures=["MiniMaxM3SparseForCausalLM"])

    found = engine.prompt_logprobs(folder, PROMPT, language_model_only=False)
    assert_matches(found, reference.logprobs(trained("m3")))


def test_damaged_indexer_shows_once_attention_is_sparse(trained, editable):
    folder = editable(
        "m3", lambda tensors: tensors["language_model.model.layers.1.self_attn.index_k_proj.weight"].neg_()
    )
    sparse = json.loads((folder / "config.json").read_text())["text_config"]["sparse_attention_config"]
    dense_tokens = sparse["sparse_topk_blocks"] * sparse["sparse_block_size"]

    errors = (engine.prompt_logprobs(folder, PROMPT) - reference.logprobs(trained("m3"))).abs()

    assert errors[:dense_tokens].max() < TOLERANCE
    assert errors[dense_tokens:].max() > 100 * TOLERANCE
