"""Each kernel's declared signature is its C struct, and a call that differs is refused."""

import re

import pytest
import torch

from sgl_eagle3_srt.cpu.kernels.build import SOURCES
from sgl_eagle3_srt.cpu.kernels.graph import launch
from sgl_eagle3_srt.cpu.kernels.signatures import SIGNATURES, pack, parameters

SCALARS = {"i64": int, "double": float}
POINTERS = {"float": torch.float32, "real": "real", "int32_t": torch.int32, "uint8_t": torch.bool}
POINTERS |= dict.fromkeys(("i64", "Weight", "CoarseWeight", "Candidate"), torch.int64)
POINTERS["char"] = torch.uint64


def c_fields(source, struct):
    body = re.search(r"typedef struct \{([^}]*)\} " + struct + ";", source)[1]
    for declaration in re.sub(r"//.*|\bconst\b", "", body).split(";")[:-1]:
        kind, names = declaration.split(maxsplit=1)
        for name in names.split(","):
            if "*" in name:
                yield name.strip("* "), POINTERS[kind]
            elif kind in SCALARS:
                yield name.strip(), SCALARS[kind]
            else:
                yield from c_fields(source, kind)


def test_the_signatures_are_the_structs_of_all_kernels():
    source = "".join(path.read_text() for path in SOURCES.glob("*.[ch]"))
    kernels = re.findall(r"^void (\w+)\(const (\w+) \*a\)", source, re.M)
    in_c = {kernel: list(c_fields(source, struct)) for kernel, struct in kernels}
    assert in_c.pop("linear_on_amx") == in_c["linear"]
    assert {each: [one[:2] for one in parameters(each, "real")] for each in SIGNATURES} == in_c


def value_of(kind):
    return torch.zeros(1, dtype=kind) if isinstance(kind, torch.dtype) else kind()


@pytest.mark.parametrize("kernel", SIGNATURES)
def test_any_wrong_argument_is_refused_by_name(kernel):
    declared = parameters(kernel)
    right = tuple(value_of(each.kind) for each in declared)
    assert len(pack(kernel, right)) == 8 * len(right)
    for wrong in (right[:-1], (*right, 0)):
        with pytest.raises(TypeError, match=f"takes {len(right)} arguments, not {len(wrong)}"):
            pack(kernel, wrong)
    for position, (name, kind, optional) in enumerate(declared):
        others = {int, float, str, torch.int32, torch.int64, torch.float32, torch.bfloat16} - {kind}
        if position == 0:  # which chooses the type of the rest
            others.remove(torch.bfloat16)
        for value in [*map(value_of, others), *([] if optional else [None])]:
            with pytest.raises(TypeError, match=f"{kernel} takes {name} as"):
                pack(kernel, (*right[:position], value, *right[position + 1 :]))


def test_a_wrong_call_never_reaches_c(c_kernels):
    x, y = torch.ones(1, 4), torch.zeros(1, 4)
    with pytest.raises(TypeError, match="eps"):
        launch("rms_norm", x, None, x, y, None, 1, 4, 3)
    with pytest.raises(TypeError, match="weight as torch.bfloat16"):
        launch("rms_norm", x.bfloat16(), None, x, y, None, 1, 4, 3.0)
    assert not y.any()
    launch("rms_norm", x, None, x, y, None, 1, 4, 3.0)
    assert y.tolist() == [[0.5] * 4]
