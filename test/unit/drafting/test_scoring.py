import random

import pytest
import torch

from sgl_eagle3.drafting.ngram import Continuation, NgramProposer
from sgl_eagle3.drafting.scoring import CandidateScorer
from sgl_eagle3.drafting.tree import Trees
from sgl_eagle3_srt.cpu.kernels.graph import Graph
from support.lookup_steps import start


def tree_of(*paths):
    names = {path: name for name, path in enumerate(paths)}
    rows = [path[-1] for path in paths], [names.get(path[:-1], -1) + 1 for path in paths]
    return Trees.with_parents(*torch.tensor(rows)[:, None])


def paths_of(trees):
    paths = [()]
    for token, parent in zip(trees.tokens[0].tolist(), trees.parents()[0].tolist(), strict=True):
        paths.append((*paths[parent], token))
    return paths[1:]


def offered(merger, head, probabilities, tokens, matched):
    found = Continuation(torch.tensor([tokens]), torch.tensor([[matched]]))
    return merger.candidates(head, torch.tensor([probabilities]), found)


HEAD = tree_of((1,), (1, 2), (3,), (1, 4))
SURENESS = [0.6, 0.5, 0.2, 0.2]


def test_a_long_match_takes_over_and_shares_the_heads_nodes():
    merger = CandidateScorer("cpu")
    merged = merger.best_tree(offered(merger, HEAD, SURENESS, [1, 7, 8, 9], matched=24))[0]
    assert paths_of(merged) == [(1,), (1, 7), (1, 7, 8), (1, 7, 8, 9)]


def test_no_match_leaves_the_heads_tree():
    merger = CandidateScorer("cpu")
    merged = merger.best_tree(offered(merger, HEAD, SURENESS, [6, 7, 8, 9], matched=0))[0]
    assert set(paths_of(merged)) == set(paths_of(HEAD))


@pytest.mark.parametrize(("matched", "truth"), [(24, [1, 2, 5, 5, 5]), (1, [6, 7, 8, 9, 5])])
def test_what_is_accepted_overrules_the_match_length(matched, truth):
    merger = CandidateScorer("cpu")
    chain = Trees.chains(torch.tensor([[1, 2, 3, 4]]))

    def choices():
        tree = offered(merger, HEAD, SURENESS, [6, 7, 8, 9], matched)
        line = offered(merger, chain, [0.5] * 4, [6, 7, 8, 9], matched)
        first = paths_of(merger.best_tree(tree)[0])[0][0], merger.best_chain(line)[0][0, 0].item()
        merger.learn(tree, torch.tensor([truth]), torch.tensor([3]))
        merger.learn(line, torch.tensor([truth]), torch.tensor([3]))
        return first

    assert truth[0] not in choices()
    assert [choices() for _ in range(40)][-1] == (truth[0], truth[0])


@pytest.mark.parametrize("seed", range(4))
def test_a_merged_tree_has_distinct_siblings_and_only_proposed_paths(seed):
    rng, merger = random.Random(seed), CandidateScorer("cpu")
    for _ in range(100):
        size, paths = rng.randint(1, 9), [()]
        while len(paths) <= size:
            if (path := (*rng.choice(paths), rng.randrange(3))) not in paths:
                paths.append(path)
        head, found = tree_of(*paths[1:]), [rng.randrange(3) for _ in range(size)]
        assert paths_of(head) == paths[1:]
        sureness = [rng.choice([0, 1, rng.random(), float("nan")]) for _ in range(size)]
        candidates = offered(merger, head, [float(p) for p in sureness], found, rng.randrange(25))
        merged = paths_of(merger.best_tree(candidates)[0])
        assert len(set(merged)) == size
        assert set(merged) <= {*paths, *(tuple(found[:n]) for n in range(size + 1))}
        truth = torch.tensor([[rng.randrange(3) for _ in range(size + 1)]])
        merger.learn(candidates, truth, torch.tensor([rng.randint(1, size + 1)]))


def test_a_whole_step_reads_nothing_on_the_host():
    """A graph refuses host reads, and its replay shows that nothing was frozen."""
    lookup, merger = NgramProposer(1, 512, 100, "cpu"), CandidateScorer("cpu")
    rows, lengths, counts = torch.tensor([0]), torch.tensor([58]), torch.tensor([1])
    sureness, accepted = torch.tensor([SURENESS]), torch.zeros(1, 5, dtype=torch.long)

    def step():
        candidates = merger.candidates(HEAD, sureness, lookup.continuation(rows, lengths, 4))
        merger.best_chain(candidates)
        trees = merger.best_tree(candidates)[0]
        merger.learn(candidates, accepted, counts)
        lookup.append(rows, lengths, accepted, counts)
        return trees

    graph = Graph()
    trees = graph.record(step)
    start(lookup, 0, [*range(10, 43), *range(10, 35)])
    graph.replay()
    assert paths_of(trees)[-1] == (35, 36, 37, 38)
