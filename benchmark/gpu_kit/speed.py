"""Speed beside plain decoding, a few servers at a time; and what each launch costs."""

import contextlib
import functools
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import torch
from machine import GIB, hardware

from gpu_kit.answering import SAMPLED
from gpu_kit.ledger import Facts, Stage, Work
from gpu_kit.profiling import ONE_STAGE, profile_step
from gpu_kit.rig import LAUNCH_SECONDS, ON_CUDA, Rig
from gpu_kit.texts import LONGEST_PROMPT
from sgl_eagle3.bench.contenders import PLAIN, parse_shape, shape_flags, speculation
from sgl_eagle3.bench.figures import summarize
from sgl_eagle3.bench.turns import Load, Request, alternate, new_salt, sort_by_answer
from sgl_eagle3.servers.client import GREEDY, Answer, Sampling, TokenIds
from sgl_eagle3.servers.server import Server, ServerFailed, wait_until_ready
from support.eagle import GOVERNOR, LOOKUP

GOVERNED, OURS, STOCK = "ours, lookup and governor", "ours, default flags", "stock, default"
ROUNDS = 5
WORKLOADS = ("chat", "quoting", "sampled")
# The most telling first. Stock's best is the fastest of its shapes in each cell.
_CONTENDERS = [GOVERNED, "stock, 3/1/4", OURS, STOCK, "stock, adaptive"]
_CONTENDERS += ["stock, 3/4/8", "stock, 1/1/2", "stock, 2/1/3"]
_SETTINGS = ("speculative_num_steps", "speculative_eagle_topk", "speculative_num_draft_tokens")
_SETTINGS += ("speculative_adaptive", "attention_backend", "max_running_requests")
_DRAFTS_ROOM = 64  # tokens that a request holds for its drafts, at most


@dataclass(frozen=True)
class Band:
    """Loads that one launch serves."""

    name: str
    in_flight: Sequence[int]
    new_tokens: int
    beside_plain: int  # 8B servers with such a pool that fit in 80 GB


_BANDS = (Band("light", (1, 8, 32), 128, 2), Band("heavy", (128, 256), 64, 1))
_REHEARSED = (Band("light", (1,), 12, 3), Band("heavy", (4,), 12, 3))


@dataclass(frozen=True)
class Uncached:
    """A short file's prompts repeat under load, and must not find each other in the cache."""

    name: str
    server: Server

    def answer(self, prompt: TokenIds, tokens: int, _salt: str, sampling: Sampling) -> Answer:
        return self.server.answer(prompt, tokens, new_salt(), sampling)


def peers(rig: Rig) -> list[str]:
    return [name for name in _contenders(rig) if name.startswith("stock")]


def stages(rig: Rig) -> list[Stage]:
    names, numbered = _contenders(rig), []
    for band in _REHEARSED if rig.rehearses else _BANDS:
        starts = range(0, len(names), band.beside_plain)
        for number, start in enumerate(starts, 1):
            group = names[start : start + band.beside_plain]
            cells = {f"{kind}, {n}": (kind, n) for kind in WORKLOADS for n in band.in_flight}
            purpose = f"{'; '.join(group)}: at {', '.join(map(str, band.in_flight))} in flight"
            work = functools.partial(_race, rig, band, group, cells)
            stage = Stage(f"speed-{band.name}-{number}", purpose, list(cells), work)
            numbered.append((start, stage))
    return [stage for _, stage in sorted(numbered, key=lambda each: each[0])]


def costs(rig: Rig) -> Stage:
    names = (PLAIN, GOVERNED) if rig.rehearses else (PLAIN, GOVERNED, STOCK, OURS)
    cases = {name: functools.partial(_cost, rig, name) for name in names}
    return Stage.of("costs", "launch time, memory and one step's profile, each alone", cases)


def _contenders(rig: Rig) -> list[str]:
    return [GOVERNED, STOCK, "stock, adaptive"] if rig.rehearses else _CONTENDERS


def _started(rig: Rig, name: str, band: Band) -> contextlib.AbstractContextManager[Server]:
    pair, (maker, _, variant) = rig.pair("large"), name.partition(", ")
    flags = pair.plain if name == PLAIN else pair.eagle3
    if name == GOVERNED:
        flags += [*LOOKUP, *GOVERNOR]
    elif maker == "stock" and name != STOCK:
        flags += shape_flags(parse_shape(variant))
    most = max(band.in_flight)
    tokens = max(4096, most * (LONGEST_PROMPT + band.new_tokens + _DRAFTS_ROOM))
    env = ONE_STAGE | ({} if maker == "ours" else {"SGL_EAGLE3": "0"})
    flags += ["--context-length", "512"]  # enough for any request here; buffers grow with it
    return rig.started(*flags, in_flight=most, tokens=tokens, env=env)


def _race(
    rig: Rig, band: Band, group: list[str], cells: dict[str, tuple[str, int]], left: list[str]
) -> Work:
    with contextlib.ExitStack() as running:
        servers = {n: running.enter_context(_started(rig, n, band)) for n in (PLAIN, *group)}
        plain, absent = servers[PLAIN], {}
        wait_until_ready(plain, timeout=LAUNCH_SECONDS)
        for name in group:
            try:
                wait_until_ready(servers[name], timeout=LAUNCH_SECONDS)
                speculation(servers[name])  # raises if it fell back to plain decoding
            except Exception as error:
                absent[name] = str(error)

        @functools.cache
        def requests(kind: str) -> list[Request]:
            prompts = rig.texts.quoting(plain) if kind == "quoting" else rig.texts.chat(plain)
            sampling = SAMPLED if kind == "sampled" else GREEDY
            asked = [Request(prompt, band.new_tokens, sampling) for prompt in prompts]
            return next(iter(sort_by_answer(plain, asked).values()))  # without those that loop

        def measure(kind: str, in_flight: int) -> Facts:
            count = max(3, 2 * in_flight)  # so that new requests arrive among running ones
            some = Load(requests(kind)).thinned(count).requests
            load = Load([some[at % len(some)] for at in range(count)], in_flight, ROUNDS)
            while True:
                engines = [Uncached(n, each) for n, each in servers.items() if n not in absent]
                try:
                    return _figures(engines, load) | _absences(absent)
                except ServerFailed as failure:  # one server's death must not cost the others
                    dead = [each.name for each in engines[1:] if not each.server.is_ready()]
                    if not dead:
                        raise
                    absent.update(dict.fromkeys(dead, str(failure)))

        for case in left:
            yield functools.partial(measure, *cells[case])


def _absences(absent: dict[str, str]) -> Facts:
    return {"problems": [f"{name} has no figures: {why}" for name, why in absent.items()]}


def _figures(engines: list[Uncached], load: Load) -> Facts:
    turns = list(alternate(engines, load))
    by_name = {each.name: [t for t in turns if t.engine == each.name] for each in engines}
    rows = {}
    for engine in engines:
        figures = summarize(by_name[engine.name], by_name[PLAIN], "", load.concurrency)
        info = engine.server.info()
        rows[engine.name] = {
            "tokens_per_second": _spread(figures.tokens_per_second_per_repeat),
            "over_plain": _spread(figures.speedup_per_repeat),
            "accept_length": figures.accept_length,
            "first_token_ms": figures.first_token_ms,
            "launch": {key: info[key] for key in _SETTINGS},
            "gears_so_far": info["internal_states"][0].get("eagle3", {}).get("gears"),
        }
    return {"gpu": hardware()["gpu"], "servers": rows}  # a later stage may run on another


def _spread(rounds: list[float]) -> Facts:
    return {"median": statistics.median(rounds), "rounds": rounds}


def _cost(rig: Rig, name: str) -> Facts:
    rig.pair("large")  # a download is no part of the launch
    before, start = _device_bytes(), time.monotonic()
    with _started(rig, name, (_REHEARSED if rig.rehearses else _BANDS)[0]) as server:
        wait_until_ready(server)
        seconds = time.monotonic() - start
        prompt = rig.texts.chat(server)[0]
        server.complete([prompt], 200)  # lets the governor settle
        leader = psutil.Process(server.process.pid)
        resident = sum(each.memory_info().rss for each in [leader, *leader.children(True)])
        return {
            "launch_seconds": seconds,
            "device_gib": (_device_bytes() - before) / GIB,
            "resident_gib": resident / GIB,
            "step": profile_step(server, prompt, rig.new_folder()),
        }


def _device_bytes() -> int:
    """That all processes hold."""
    free, total = torch.cuda.mem_get_info() if ON_CUDA else (0, 0)
    return total - free
