from itertools import pairwise

import pytest
import torch

from m3q.models.model import Model
from m3q.models.ragged import History, RaggedModel, Run
from tests import tiny
from tests.families import FAMILIES

# M3's indexer acts from 33 tokens on.
SEQUENCES = [tiny.windows(1, length, seed=length)[0].tolist() for length in (150, 1, 20, 97)]


def logits(ragged, runs):
    hidden = ragged.begin(runs)
    for index in range(ragged.model.architecture.layers):
        ragged.layer(index)(hidden)
    return ragged.head()(hidden[:, 0]).split([len(run.tokens) for run in runs])


def opened(folder):
    return RaggedModel(Model.open(folder), torch.device("cpu"), torch.float32), tiny.load(folder)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("in_pieces", [False, True])
def test_sequences_side_by_side_equal_transformers_on_each_alone(trained, family, in_pieces, monkeypatch):
    if in_pieces:
        monkeypatch.setattr("m3q.models.layer._BATCH_TOKENS", 57)
        monkeypatch.setattr("m3q.models.ragged._MASKED_QUERIES", 10)
    ragged, whole = opened(trained(family))
    for tokens, found in zip(SEQUENCES, logits(ragged, [Run(tokens) for tokens in SEQUENCES]), strict=True):
        torch.testing.assert_close(found, whole(input_ids=torch.tensor([tokens])).logits[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_continued_sequence_equals_the_whole_one(trained, family, monkeypatch):
    monkeypatch.setattr("m3q.models.ragged._GROWTH", 1)
    (ragged, whole), tokens, history = opened(trained(family)), SEQUENCES[0], History()
    cuts = [0, 31, 32, 33, 34, 100, 101, 102]
    found = [logits(ragged, [Run([7, 8]), Run(tokens[a:b], a, history)])[1] for a, b in pairwise(cuts)]
    expected = whole(input_ids=torch.tensor([tokens[:102]])).logits[0]
    torch.testing.assert_close(torch.cat(found), expected, atol=1e-4, rtol=1e-4)
