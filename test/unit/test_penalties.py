"""Each node of a tree is penalised as plain decoding would penalise the text that leads to it."""

import random
from array import array
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from sgl_eagle3_srt.workarounds.penalties import penalize

VOCABULARY, EOS = 6, 5


def random_request(draw):
    settings = SimpleNamespace(
        frequency_penalty=draw.choice((0.0, -0.4, 1.2)),
        presence_penalty=draw.choice((0.0, 0.7)),
        repetition_penalty=draw.choice((1.0, 0.8, 1.5)),
        min_new_tokens=draw.choice((0, 3, 7)),
        stop_token_ids=draw.choice((None, {0}, {2, VOCABULARY})),
    )
    return SimpleNamespace(
        sampling_params=settings,
        output_ids=array("q", draw.choices(range(VOCABULARY), k=draw.randrange(7))),
        eos_token_ids=None,
        tokenizer=SimpleNamespace(additional_stop_token_ids=None, eos_token_id=EOS),
    )


def one_by_one(logits, settings, text):
    for token, count in Counter(text).items():
        score = logits[token] - settings.frequency_penalty * count - settings.presence_penalty
        logits[token] = score * settings.repetition_penalty ** (1 if score < 0 else -1)
    if len(text) < settings.min_new_tokens:
        logits[list({EOS, *(settings.stop_token_ids or ())} - {VOCABULARY})] = -torch.inf


@pytest.mark.parametrize("nodes", [1, 2, 5, 9])
def test_random_trees(nodes):
    draw, generator = random.Random(nodes), torch.Generator().manual_seed(nodes)
    for _ in range(60):
        requests = [random_request(draw) for _ in range(draw.randint(1, 3))]
        tokens = torch.randint(VOCABULARY, (len(requests), nodes), generator=generator)
        logits = torch.randn(len(requests), nodes, VOCABULARY, generator=generator)
        expected, (children, siblings) = logits.clone(), torch.full((2, *tokens.shape), -1)
        for row, request in enumerate(requests):
            texts, spread = [list(request.output_ids)], draw.choice((1, 3, nodes))
            for node in range(1, nodes):
                parent = draw.randrange(max(0, node - spread), node)
                siblings[row, node] = children[row, parent]
                children[row, parent] = node
                texts.append([*texts[parent], int(tokens[row, node])])
            for scores, text in zip(expected[row], texts, strict=True):
                one_by_one(scores, request.sampling_params, text)
        trees = SimpleNamespace(
            draft_token=tokens.flatten(),
            draft_token_num=nodes,
            retrieve_next_token=children,
            retrieve_next_sibling=siblings,
        )
        penalize(logits.flatten(0, 1), requests, trees)
        torch.testing.assert_close(logits, expected)
