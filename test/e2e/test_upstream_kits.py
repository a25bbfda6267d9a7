"""SGLang's own test kits for speculative decoding, from its wheel, against our servers.

The accuracy, performance and parity kits need datasets, a GPU's thresholds or their own launch.
SGLang refuses sampling masks under speculation. SmolLM2 never closes the JSON object of
`test_constrained_decoding`, which the grammar kit stands in for.
"""

import pytest
from sglang.test.kits import spec_server_kits as kits
from sglang.test.kits.abort_timeout_kit import AbortAllMixin
from sglang.test.server_fixtures import spec_eagle_fixture as fixture

from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import HEAD, TARGET
from support import eagle, tiny

pytestmark = [pytest.mark.slow, pytest.mark.both_versions]


class OnOurServer(fixture.SpecEagleServerBase):
    """The kits' helpers, without their launch on a fixed port."""

    @classmethod
    def setUpClass(cls):
        pass

    tearDownClass = setUpClass


def serving(request, launch, model, *flags):
    with launch(*flags, *eagle.LOOKUP) as server:
        request.cls.base_url, request.cls.process = server.url, server.process
        request.cls.model, request.cls._tokenizer = str(model), None
        yield
        assert eagle.status(server)["mode"] == "graph"


@pytest.fixture(scope="class")
def real_model(request, launch):
    model = local_folder(TARGET)
    flags = ["--model-path", model, "--cuda-graph-bs-decode", 1, "--enable-return-hidden-states"]
    flags += ["--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", HEAD]
    flags += ["--speculative-eagle-topk", 4]  # the kits' thresholds are for a larger head's chains
    flags += ["--speculative-num-steps", 3, "--speculative-num-draft-tokens", 8]
    yield from serving(request, launch, model, *flags)


@pytest.fixture(scope="class")
def tiny_model(request, launch, tmp_path_factory):
    """With Llama 2's vocabulary size, from which the kits draw token ids."""
    sizes = {"vocab_size": 32_000, "max_position_embeddings": 8192}
    target = tiny.Target(tmp_path_factory.mktemp("target"), **sizes)
    head = tiny.TrainedHead(
        tmp_path_factory.mktemp("head"), target, vocab_size=32_000, max_positions=8192
    )
    flags = [*eagle.flags(target, head, eagle.TREE), "--max-total-tokens", 65_536]
    yield from serving(request, launch, target.folder, *flags, *eagle.GOVERNOR)


@pytest.mark.usefixtures("real_model")
class TestKitsThatNeedLanguage(
    kits.SpecCorrectnessKit, kits.SpecGrammarKit, kits.SpecHiddenStatesKit, OnOurServer
):
    acc_length_thres = fixture.Eagle3Base.acc_length_thres
    batch_accept_len_thres = fixture.Eagle3Base.batch_accept_len_thres


@pytest.mark.usefixtures("tiny_model")
class TestKitsThatSendManyTokens(
    kits.SpecLogprobKit, kits.SpecPenaltyKit, AbortAllMixin, OnOurServer
):
    logprob_match_delta = 1e-3  # float32
    abort_all_max_new_tokens = 8000
    radix_num_nodes, radix_seed = 400, None  # the kit's own, on 1.0.1
    test_radix_attention = kits.SpecFeatureKit.test_radix_attention
    test_request_abort = kits.SpecFeatureKit.test_request_abort
