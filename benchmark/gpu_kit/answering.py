"""One launch, held to a plain server; and many of them, loading side by side."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpu_kit import judge
from gpu_kit.ledger import Facts, Stage, Work, problems
from gpu_kit.rig import LAUNCH_SECONDS, ON_CUDA, Rig
from gpu_kit.texts import LONGEST_PROMPT
from sgl_eagle3.bench.figures import accept_length
from sgl_eagle3.bench.turns import new_salt
from sgl_eagle3.servers.client import GREEDY, Client, Completion, Sampling, TokenIds
from sgl_eagle3.servers.server import Server, wait_until_ready
from support import eagle

SAMPLED = Sampling(temperature=0.7, top_p=0.9)
STOCK = {"SGL_EAGLE3": "0"}
_LENGTHS = (64, 24, 96, 40, 80, 48, 56)  # so that the batch drains unevenly
_SIDE_BY_SIDE = 6 if ON_CUDA else 2
_UNLESS_ASKED_FOR = {"SGL_EAGLE3_LOOKUP": "off", "SGL_EAGLE3_GOVERNOR": "off"}


@dataclass(frozen=True)
class Launch:
    pair: str
    flags: Sequence[object] = ()
    backend: str | None = None  # that must be serving in the end
    env: Mapping[str, str] = field(default_factory=dict)
    plugin: Path | None = None
    graphs: Mapping[str, bool] = field(default_factory=lambda: {"draft": True, "extend": True})
    finding: str | None = None  # that must be reported
    is_alone: bool = False  # no other server loads meanwhile


def stage(
    rig: Rig, name: str, purpose: str, launches: dict[str, Launch], other_sglang: bool = False
) -> Stage:
    def work(left: list[str]) -> Work:
        with contextlib.ExitStack() as running:
            start = functools.partial(rig.started, other_sglang=other_sglang)
            plain_of = functools.cache(lambda *flags: running.enter_context(start(*flags)))

            @functools.cache
            def servers(case: str) -> tuple[Server, Server, contextlib.ExitStack]:
                launch, own = launches[case], running.enter_context(contextlib.ExitStack())
                pair, env = rig.pair(launch.pair), _UNLESS_ASKED_FOR | launch.env
                ours = start(*pair.eagle3, *launch.flags, env=env, plugin=launch.plugin)
                return plain_of(*pair.plain), own.enter_context(ours), own

            def run(case: str, *later: str) -> Facts:
                plain, server, own = servers(case)
                with own:
                    for ahead in later:
                        if not launches[ahead].is_alone:
                            with contextlib.suppress(Exception):  # it comes again in its own turn
                                servers(ahead)
                    wait_until_ready(plain, server, timeout=LAUNCH_SECONDS)
                    return examine(rig, launches[case], server, plain)

            for at in range(len(left)):
                yield functools.partial(run, *left[at : at + _SIDE_BY_SIDE])

    return Stage(name, purpose, list(launches), work)


def examine(rig: Rig, launch: Launch, server: Server, plain: Server) -> Facts:
    if launch.env == STOCK:
        return judge.against_transformers(server, plain, rig.pair(launch.pair).target)
    plan = eagle.status(server)["plan"] or {}
    window = plan.get("draft_window") or plan.get("recommended_window") or LONGEST_PROMPT
    chat, quoting = rig.texts.chat(plain), rig.texts.quoting(plain)
    long = rig.texts.long(plain, window + 64)
    prompts = [chat[0], quoting[0], long, chat[len(chat) // 2], quoting[-1], chat[-1], chat[0]]
    expected, answers = _ask(plain, prompts), _ask(server, prompts)
    tokens = [each.token_ids for each in answers]
    gap = judge.widest_gap(plain, prompts, tokens)
    # A broken capture can leave CUDA's random generator unusable, which greedy requests miss.
    sampled = server.answer(chat[0], 8, new_salt(), SAMPLED)

    info, status = server.info(), eagle.status(server)
    codes = [finding["code"] for finding in status["findings"]]
    accepted = accept_length(answers[:-1]) or 1
    wants = {feature: f"--eagle3-{feature}" in launch.flags for feature in ("lookup", "governor")}
    has_drafted = any(gear["steps"] and gear["batches"] for gear in status["gears"])
    backend = info["attention_backend"]
    differing = sum(a != b.token_ids for a, b in zip(tokens, expected, strict=True))
    wrong = {
        f"a token is {gap:.3g} behind the plain server's choice": differing and gap > judge.TIE,
        "a sampled request got no answer": not sampled.token_ids,
        f"the graphs are {status['graphs']}": not launch.graphs.items() <= status["graphs"].items(),
        f"the mode is {status['mode']}": (status["mode"] == "plain") == bool(launch.graphs),
        # The governor may seldom draft. A head alone has no such excuse.
        "too few drafts were accepted": launch.graphs and accepted <= 1.2 - 0.2 * wants["governor"],
        "a request that asked for no drafts got some": (accept_length(answers[-1:]) or 1) > 1,
        "the governor never drafted": wants["governor"] and not has_drafted,
        **{f"{name} is off": is_wanted and not status[name] for name, is_wanted in wants.items()},
        f"the backend is {backend}": ON_CUDA and launch.backend not in (None, backend),
        f"there is no finding {launch.finding}": launch.finding not in (None, *codes),
    }
    facts = {
        "sglang": info["version"],
        "backend": backend,
        "answers": len(answers),
        "differing_answers": differing,
        "widest_gap": gap,
        "plain_widest_gap": judge.widest_gap(plain, prompts, [e.token_ids for e in expected]),
        "accept_length": accepted,
        "long_prompt": {"tokens": len(long), "window": plan.get("draft_window")},
        **{key: status[key] for key in ("mode", "graphs", "gears")},
        "findings": {finding["code"]: finding["message"] for finding in status["findings"]},
    } | problems(wrong)
    if launch.pair == "gpt-oss":
        more = judge.against_transformers(server, plain, rig.pair(launch.pair).target)
        facts |= more | {"problems": facts["problems"] + more["problems"]}
    return facts


def _ask(server: Client, prompts: list[TokenIds]) -> list[Completion]:
    """All at once. The last asks for no drafts."""
    settings = [GREEDY.params(length) for length in _LENGTHS]
    settings[-1]["custom_params"] = {"eagle3_drafts": False}
    replies = server.generate(input_ids=prompts, sampling_params=settings)
    return [Completion.from_reply(reply) for reply in replies]
