"""Every Triton kernel of ours compiles for Hopper and Blackwell, which takes no GPU.

That finds faults of types and of lowering. It says nothing of results or of speed.
"""

import ast
import importlib
from dataclasses import dataclass
from pathlib import Path

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from sgl_eagle3.drafting.fused.ngram import NgramTables
from sgl_eagle3.drafting.fused.scoring import Scorer

ROOT = Path(__file__).parents[2]
PACKAGES = (ROOT / "sgl_eagle3", ROOT / "python/sgl_eagle3_srt")
SHARED_MEMORY_BYTES = 227 << 10  # what a block may have, on both


@dataclass
class Case:
    """A kernel's arguments, as its caller gives them: a type's name, or a constant's value."""

    arguments: dict[str, object]
    warps: int = 4
    is_slow: bool = False


def softmax_case(dtype, columns):
    tensors = {"logits": f"*{dtype}", "log_sums": "*fp32"}
    return Case(tensors | {"stride": "i32", "columns": columns, "block": 4096}, warps=8)


def lookup_case(block, **others):
    tables = {
        "texts": NgramTables("*i32", "*i32", "*i64", "i32", "i32"),
        "scorer": Scorer("*fp32", "*i64", "*i32"),
    }
    batch = {"rows": "*i64", "roots": "*i64", "tokens": "*i64", "tokens_stride": "i32"}
    return Case(
        tables | batch | {"count": "i32", "candidates": "*i64"} | others | {"block": block},
        is_slow=block > 16,
    )


MERGED = {"merged": "*i64", "looked_up": "*u1", "merged_costs": "*i64"}
MERGED |= {"scores": "*fp32", "scores_stride": "i32"}
BEAM = {
    **dict.fromkeys(["expanded", "kept", "merged_expanded", "merged_kept"], "*i64"),
    **dict.fromkeys(["expanded_stride", "kept_stride", "topk", "width"], "i32"),
}
LOOKUP = {
    "merge_chain": MERGED | {"chances": "*i64", "highest_cost": "i32"},
    "merge_beam": MERGED | BEAM,
    "note_accepted": {"tokens": "*i32", "counts": "*i32", "learns": "i32"},
}
CASES = {
    **{
        f"sgl_eagle3.drafting.fused.kernels:{name}": [
            lookup_case(n, **others) for n in (16, 32, 64)
        ]
        for name, others in LOOKUP.items()
    },
    "sgl_eagle3.train.softmax_kernel:_softmax_rows": [
        softmax_case("bf16", 32000),
        softmax_case("fp16", 151936),
        softmax_case("fp32", 224),
    ],
}


def kernels_in(package):
    """Each function under Triton's `jit`, and whether another such function calls it."""
    found, called = [], set()
    for path in package.rglob("*.py"):
        module = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        source = path.read_text()
        for node in ast.walk(ast.parse(source)) if "triton" in source else ():
            if isinstance(node, ast.FunctionDef) and any(map(is_jit, node.decorator_list)):
                found.append((module, node.name))
                called |= {name_called(each) for each in ast.walk(node)}
    return {f"{module}:{name}": name in called for module, name in found}


def name_called(node):
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else None


def is_jit(decorator):
    return (name_called(decorator) or ast.unparse(decorator).rpartition(".")[2]) == "jit"


def test_every_kernel_has_a_case():
    """A function that a kernel calls is compiled with it."""
    kernels = {name: called for each in PACKAGES for name, called in kernels_in(each).items()}
    assert {name for name, called in kernels.items() if not called} <= set(CASES) <= set(kernels)


def test_kernels_are_found_however_they_are_decorated(tmp_path):
    (tmp_path / "new.py").write_text(
        "import triton\n"
        "@triton.jit\ndef helper(): pass\n"
        "@triton.autotune([], [])\n@triton.jit(debug=True)\ndef tuned(): helper()\n"
        "def factory():\n  @jit\n  def nested(): pass\n"
    )
    found = {name.partition(":")[2]: called for name, called in kernels_in(tmp_path).items()}
    assert found == {"helper": True, "tuned": False, "nested": False}


@pytest.mark.parametrize("capability", [90, 100])
@pytest.mark.parametrize(
    ("name", "case"),
    [
        pytest.param(name, case, marks=[pytest.mark.slow] * case.is_slow)
        for name, cases in CASES.items()
        for case in cases
    ],
)
def test_it_compiles(name, case, capability):
    module, function = name.split(":")
    kernel = getattr(importlib.import_module(module), function)
    while not isinstance(kernel, triton.JITFunction):
        kernel = kernel.fn  # under autotune or heuristics
    constants = {key: value for key, value in case.arguments.items() if isinstance(value, int)}
    types = {
        key: "constexpr" if key in constants else case.arguments[key] for key in kernel.arg_names
    }
    source = ASTSource(kernel, types, constants)
    target = GPUTarget("cuda", capability, 32)
    built = triton.compile(source, target=target, options={"num_warps": case.warps})
    assert f".target sm_{capability}" in built.asm["ptx"] and built.asm["cubin"]
    assert built.metadata.shared <= SHARED_MEMORY_BYTES
