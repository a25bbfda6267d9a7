"""The launches that must answer as a plain server does."""

import functools
import itertools
from dataclasses import replace

import torch
from machine import GIB

from gpu_kit import answering, judge
from gpu_kit.answering import STOCK, Launch
from gpu_kit.ledger import Facts, Stage, problems
from gpu_kit.rig import FAULTS, ON_CUDA, SABOTEUR, Pair, Rig
from sgl_eagle3.bench.figures import accept_length
from sgl_eagle3.check import Tree
from sgl_eagle3.servers.flags import tree_flags
from sgl_eagle3.servers.server import wait_until_ready
from support import eagle
from support.eagle import GOVERNOR, LOOKUP, SWITCHING

SHAPES = {"chain": tree_flags(Tree(*eagle.CHAIN)), "tree": tree_flags(Tree(*eagle.TREE))}
# With the GiB that all GPUs together need.
PUBLISHED = {
    "openai/gpt-oss-20b": ("RedHatAI/gpt-oss-20b-speculator.eagle3", 40),
    "openai/gpt-oss-120b": ("lmsys/EAGLE3-gpt-oss-120b-bf16", 130),
    "meta-llama/Llama-3.3-70B-Instruct": ("lmsys/sglang-EAGLE3-LLaMA3.3-Instruct-70B", 155),
}
_DRAFTING = {
    "head alone": (),
    "lookup and governor": (*LOOKUP, *GOVERNOR),
    "lookup": LOOKUP,
    "every switch of size": GOVERNOR,
}


def _drafting(backend: str, shape: str, drafting: str) -> Launch:
    flags = ("--attention-backend", backend, *SHAPES[shape], *_DRAFTING[drafting])
    launch = Launch("small", flags, backend)
    is_forced = drafting == "every switch of size"
    return replace(launch, env=SWITCHING, plugin=SABOTEUR) if is_forced else launch


def _matrix(rig: Rig, rehearsed: slice) -> dict[str, Launch]:
    # flashinfer comes last, since it may first compile its kernels for minutes.
    usual, rarer = list(_DRAFTING)[:2], list(_DRAFTING)[2:]
    cases = [
        *itertools.product(["fa3"], SHAPES, usual + rarer),
        *itertools.product(["triton", "flashinfer"], SHAPES, usual),
    ]
    cases = cases[rehearsed] if rig.rehearses else cases
    return {", ".join(case): _drafting(*case) for case in cases}


def exact(rig: Rig) -> Stage:
    purpose = "greedy tokens against a plain server's, on each backend"
    return answering.stage(rig, "exact", purpose, _matrix(rig, slice(1, 8, 3)))


def exact_on_other_sglang(rig: Rig) -> Stage:
    name, purpose = "exact-other-sglang", "the same, on the other version of SGLang"
    cases = _matrix(rig, slice(1))
    if (rig.args.other_sglang / "sglang").is_dir():
        return answering.stage(rig, name, purpose, cases, other_sglang=True)
    return Stage.of(name, purpose, dict.fromkeys(cases, lambda: {"skipped": "no --other-sglang"}))


def launches(rig: Rig) -> Stage:
    def gpt_oss(backend: str, shape: str) -> tuple[str, ...]:
        return ("--attention-backend", backend, *SHAPES[shape])

    corrected = {"SGL_EAGLE3_TREE_WINDOW": "1"}
    cases = {
        "a narrow head": Launch("narrow", SHAPES["chain"], finding="fc-width"),
        "a misfit": Launch("misfit", SHAPES["chain"], graphs={}, finding="fc-width"),
        "GPT-OSS, flashinfer": Launch("gpt-oss", gpt_oss("flashinfer", "chain"), finding="backend"),
        "GPT-OSS, corrected tree": Launch(
            "gpt-oss", gpt_oss("triton", "tree"), "triton", corrected
        ),
        # We would serve a chain there, so stock SGLang shows whether that caution is needed.
        "GPT-OSS, stock's tree on fa3": Launch("gpt-oss", gpt_oss("fa3", "tree"), env=STOCK),
    }
    return answering.stage(rig, "launches", "the launches that stock SGLang dies of", cases)


def faults(rig: Rig) -> Stage:
    kinds, phases = ("shape", "sync", "memory"), ("draft", "extend")
    cases = {
        f"{kind} in {phase}": Launch(
            "tiny",
            SHAPES["chain"],
            env={"CAPTURE_FAULT": f"{kind}:{phase}"},
            plugin=FAULTS,
            graphs={each: each != phase for each in phases},
            finding="capture-failed",
            is_alone=kind == "memory",  # it takes all that the device has
        )
        for kind, phase in itertools.product(kinds, phases)
    }
    return answering.stage(rig, "faults", "real faults inside a graph's capture", cases)


def published(rig: Rig) -> Stage:
    cases = {name: functools.partial(_serve_published, rig, name) for name in PUBLISHED}
    if rig.rehearses:
        cases = {"the small pair": lambda: _serve_alone(rig, rig.pair("small"), 1)}
    return Stage.of("published", "large models with published heads, if there is room", cases)


def _serve_published(rig: Rig, target: str) -> Facts:
    head, gib = PUBLISHED[target]
    each = torch.cuda.get_device_properties(0).total_memory / GIB
    sizes = [n for n in (1, 2, 4, 8) if n <= torch.cuda.device_count() and n * each >= gib]
    if not sizes:
        return {"skipped": f"needs {gib} GiB on up to 8 GPUs"}
    return _serve_alone(rig, Pair(target, head), sizes[0])


def _serve_alone(rig: Rig, pair: Pair, ranks: int) -> Facts:
    """There is no room for a plain server, so its own prefill is the judge."""
    always_drafting = ["--eagle3-governor", "off", "--eagle3-on-fault", "error"]
    with rig.started(*pair.eagle3, "--tp-size", ranks, *always_drafting) as server:
        wait_until_ready(server, timeout=60 * rig.args.minutes)
        prompts = rig.texts.chat(server)[:24]
        answers = server.complete(prompts, 64)
        gap = judge.widest_gap(server, prompts, [each.token_ids for each in answers])
        mode, accepted = eagle.status(server)["mode"], accept_length(answers) or 1
    wrong = {
        f"a token is {gap:.3g} behind the prefill's choice": gap > judge.TIE,
        f"the mode is {mode}": mode != "graph",
        "too few drafts were accepted": accepted <= (1.5 if ON_CUDA else 1.1),
    }
    return {"widest_gap": gap, "accept_length": accepted} | problems(wrong)
