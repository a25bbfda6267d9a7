"""The bundled head drafts alike, whichever trainer's format it is saved in."""

from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open

from sgl_eagle3.check import check
from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.prompts import builtin_prompts
from support import dialects, eagle


@pytest.fixture(scope="module")
def model():
    return SimpleNamespace(folder=local_folder(TARGET))


@pytest.fixture(scope="module")
def original(model):
    with safe_open(model.folder / "model.safetensors", "pt") as weights:
        embedding = weights.get_tensor("model.embed_tokens.weight")
    return dialects.Original(HEAD, check(str(model.folder), str(HEAD)).plan, TARGET, embedding)


def serve(launch, model, head, spy_folder):
    flags = eagle.flags(model, head, eagle.CHAIN, eagle.EAGER)
    # A dialect that stores float16 could round a weight to another 8-bit value.
    env = {"TEST_SPY": str(spy_folder), "SGL_EAGLE3_CPU_8BIT": "0"}
    with launch(*flags, "--skip-server-warmup", env=env) as server:
        prompts = [server.tokenize(conversation) for conversation in builtin_prompts()[:2]]
        earlier = set(spy_folder.glob("*.pt"))
        # One at a time, so that no race decides what is batched.
        answers = [eagle.greedy(server, [prompt], [24])[0] for prompt in prompts]
        status = eagle.status(server)
    first_round = sorted(set(spy_folder.glob("*.pt")) - earlier)[:3]
    return SimpleNamespace(
        status=status,
        tokens=[answer["output_ids"] for answer in answers],
        verifies=[answer["meta_info"]["spec_verify_ct"] for answer in answers],
        accept_length=eagle.accept_length(answers),
        logits=torch.cat([torch.load(path)["logits"] for path in first_round]),
    )


@pytest.fixture(scope="module")
def expected(launch, model, tmp_path_factory):
    return serve(launch, model, HEAD, tmp_path_factory.mktemp("spy"))


@pytest.mark.slow
@pytest.mark.parametrize("write", dialects.WRITERS)
def test_the_accept_length_is_the_originals(launch, model, original, expected, tmp_path, write):
    write(original, tmp_path / "head")
    found = serve(launch, model, tmp_path / "head", tmp_path)
    assert found.status["plan"]["dialect"] == write.__name__
    assert (found.tokens, found.verifies) == (expected.tokens, expected.verifies)
    assert found.accept_length > 1.2
    # So few rounds might hide a tap that is one layer off, or another RoPE base.
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-3, rtol=1e-4)
