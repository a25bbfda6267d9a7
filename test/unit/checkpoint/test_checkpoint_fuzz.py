"""Whatever the files hold: a finding, never a crash, a hang or a large allocation."""

import io
import random
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sgl_eagle3.checkpoint.tensors import read_safetensors_index
from sgl_eagle3.checkpoint.torch_file import UnknownOpcode, load_inert
from support.checkpoints import (
    IDS,
    ITEM_BYTES,
    Pair,
    Tensor,
    labels,
    safetensors_bytes,
    state_dict_pickle,
    write_torch_file,
)

ROUNDS = 400
examples = settings(
    max_examples=200, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
tensors = st.builds(
    Tensor,
    st.lists(st.sampled_from([0, 1, 16, 32]), max_size=3).map(tuple),
    st.sampled_from(sorted(ITEM_BYTES)),
)
KEYS = [
    *("architectures", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("vocab_size", "draft_vocab_size", "target_hidden_size", "num_aux_hidden_states", IDS),
    *("eagle_config", "transformer_layer_config", "speculators_config", "proposal_methods"),
    *("rope_scaling", "rope_parameters", "rope_theta", "factor", "type", "mrope_section"),
    *("quantization_config", "quant_method", "sliding_window", "layer_types", "torch_dtype"),
    *("use_aux_hidden_state", "tie_word_embeddings", "recommended", "steps", "target_layer_ids"),
]
values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 40) | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=6,
)


def assert_judged(report):
    assert "warning[check-failed]" not in labels(report), report.findings
    assert report.plan is None or report.verdict != "unusable"


def mutate(data: bytes, rng: random.Random, regions: list[range]) -> bytes:
    mutant = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.choice(rng.choice(regions))
        patch = rng.choice([rng.randbytes(1), b"\xff" * 4, b"\xff\xff\xff\x7f", b"9", b"\0"])
        mutant[at : at + len(patch)] = patch
    return bytes(mutant[: rng.randrange(len(mutant))] if rng.random() < 0.1 else mutant)


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("part", ["safetensors", "zip", "pickle"])
def test_mutated_files(pair, part):
    file = "model.safetensors" if part == "safetensors" else "pytorch_model.bin"
    path = pair.write(file).head / file
    sound = state_dict_pickle(pair.tensors) if part == "pickle" else path.read_bytes()
    regions = [range(16), range(1400), range(len(sound) - 1000, len(sound))]
    rng, verdicts = random.Random(0), []
    tracemalloc.start()
    try:
        for _ in range(ROUNDS):
            mutant = mutate(sound, rng, regions)
            if part == "pickle":
                write_torch_file(path, pair.tensors, mutant)
            else:
                path.write_bytes(mutant)
            report = pair.check()
            assert_judged(report)
            verdicts.append(report.verdict)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 16 << 20
    assert verdicts.count("unusable") > ROUNDS / 2


@examples
@given(st.dictionaries(st.sampled_from(KEYS), values, max_size=3), st.booleans())
def test_any_config(tmp_path, claims, of_target):
    pair = Pair.sound(tmp_path)
    (pair.target if of_target else pair.config).update(claims)
    assert_judged(pair.report())


@examples
@given(st.data())
def test_any_tensors(tmp_path, data):
    pair = Pair.sound(tmp_path)
    more = ["embed_tokens.weight", "input_norm.weight", "midlayer.self_attn.q_norm.weight"]
    names = st.sampled_from([*pair.tensors, *more, "layers.7.mlp.up_proj.weight"])
    pair.tensors |= data.draw(st.dictionaries(names, st.none() | tensors, max_size=4))
    pair.tensors = {name: tensor for name, tensor in pair.tensors.items() if tensor}
    assert_judged(pair.report())


@examples
@given(st.dictionaries(st.text(min_size=1, max_size=8), tensors, max_size=4))
def test_a_safetensors_index_locates_every_tensor(stored):
    data = safetensors_bytes(stored)
    index = read_safetensors_index(io.BytesIO(data), "file")
    assert {t.name: (t.dtype, t.shape, data[t.offset : t.offset + t.size]) for t in index} == {
        name: (t.dtype, t.shape, t.content(name)) for name, t in stored.items()
    }


@examples
@given(st.lists(st.sampled_from([*(bytes([c]) for c in b"()]}NRQabestu\x85\x86\x93\x94"), b"K1"])))
def test_any_pickle_program(opcodes):
    with suppress(ValueError, UnknownOpcode):
        load_inert(b"ca\nb\n" + b"".join(opcodes) + b".")
