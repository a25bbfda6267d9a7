"""What the stages work with: pairs of target and head, and servers that share one device."""

import argparse
import contextlib
import copy
import functools
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from machine import DEVICE, RESULTS

from gpu_kit.texts import Texts
from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.servers.server import Server, cause_of_exit, kill_group, reserved_port, spawn_group
from support import tiny
from support.eagle import ADMIN
from support.servers import Launcher

ON_CUDA = DEVICE.type == "cuda"
ROOT = Path(__file__).resolve().parents[2]
FAULTS, SABOTEUR = Path(__file__).with_name("plugin"), ROOT / "test" / "support" / "saboteur"
LAUNCH_SECONDS = 400  # the first launches on a machine compile kernels

# The pools are capped in tokens. A smaller fraction would count the neighbours' memory against us.
_SHARING_A_GPU = (
    *("--mem-fraction-static", 0.97, "--cuda-graph-max-bs-prefill", 256),
    *("--dtype", "bfloat16"),
)
_HEAD_DIM = 64  # the smallest that flashinfer takes
_TINY_TARGETS = {"llama": {}, "gpt_oss": {"num_experts_per_tok": 4, "experts_per_token": 4}}
_TINY_HEADS = {  # each one's target, and its changes to the tests' Plan
    "tiny": ("llama", {"recommended_window": 64}),
    "narrow": ("llama", {"hidden_size": 48, "embedding": "head"}),
    "misfit": ("llama", {"target_hidden_size": 96, "embedding": "head", "updates": 0}),
    "gpt-oss": ("gpt_oss", {}),  # every expert is used, so that rounding cannot pick another
}


@dataclass(frozen=True)
class Pair:
    target: str
    head: str

    @property
    def plain(self) -> list[str]:
        return ["--model-path", self.target]

    @property
    def eagle3(self) -> list[str]:
        drafting = ["--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path"]
        return [*self.plain, *drafting, self.head]


class Rig:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.rehearses = args, args.rehearse
        self.name = "gpu-rehearsal" if self.rehearses else "gpu"
        given = ("small_target", "small_head", "target", "head", "prompts", "code")
        self.inputs = {key: Path(value).name for key in given if (value := getattr(args, key))}
        self.texts = Texts(args.prompts, args.code)
        self._logs = RESULTS / f"{self.name}-logs"
        self._launchers: dict[bool, Launcher] = {}
        self._running = contextlib.ExitStack()
        self._tiny_target = functools.cache(self._write_tiny_target)
        self.pair = functools.cache(self._find_pair)

    def close(self) -> None:
        self.drop_launchers()
        if "scratch" in vars(self):
            shutil.rmtree(self.scratch, ignore_errors=True)

    def drop_launchers(self) -> None:
        """A fork server that was cut off in mid-call would answer the wrong question next."""
        self._running.close()
        self._launchers.clear()

    @functools.cached_property
    def scratch(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="gpu-kit-"))

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    @contextlib.contextmanager
    def started(
        self,
        *flags: object,
        in_flight: int = 8,
        tokens: int = 8192,
        env: Mapping[str, str] | None = None,
        plugin: Path | None = None,
        other_sglang: bool = False,
    ) -> Iterator[Server]:
        """A server that may still be loading. `in_flight` also lifts SGLang's cap of 48."""
        limits = ("--max-running-requests", in_flight, "--cuda-graph-max-bs-decode", in_flight)
        limits += ("--max-total-tokens", tokens)
        env = {"PYTHONPATH": self._path(other_sglang, plugin), **(env or {})}
        with reserved_port() as port:
            shared = (*limits, *ADMIN, "--sleep-on-idle", "--nccl-port", port)
            flags = (*shared, *(_SHARING_A_GPU if ON_CUDA else ()), *flags)
            # A GPU's driver does not survive a fork.
            with self._launcher(other_sglang).started(*flags, env=env, cold=ON_CUDA) as server:
                yield server

    def python(self, *arguments: object, **env: str) -> tuple[int, str]:
        """Its exit status and its output. Whatever it starts ends with it."""
        log = self.new_folder() / "output"
        command = [sys.executable, *map(str, arguments)]
        process = spawn_group(command, {"PYTHONPATH": self._path(False), **env}, log)
        try:
            return process.wait(), log.read_text(errors="replace")
        finally:
            kill_group(process.pid)
            process.wait()

    def succeeding(self, *arguments: object, **env: str) -> str:
        status, output = self.python(*arguments, **env)
        if status:
            raise RuntimeError(f"exit status {status}\n{cause_of_exit(output)}")
        return output

    def _path(self, other_sglang: bool, *plugins: Path | None) -> str:
        first = self.args.other_sglang.absolute() if other_sglang else None
        folders = (first, *plugins, ROOT, ROOT / "python", os.environ.get("PYTHONPATH"))
        return os.pathsep.join(str(folder) for folder in folders if folder)

    def _launcher(self, other_sglang: bool) -> Launcher:
        if other_sglang not in self._launchers:
            # A fork keeps its parent's path, so that holds every plugin.
            env = {"PYTHONPATH": self._path(other_sglang, FAULTS, SABOTEUR)}
            env |= {"OMP_NUM_THREADS": "1"} if self.rehearses else {}
            launcher = Launcher(self._logs / time.strftime("%Y%m%d-%H%M%S"), env)
            self._launchers[other_sglang] = self._running.enter_context(launcher)
        return self._launchers[other_sglang]

    def _find_pair(self, name: str) -> Pair:
        args = self.args
        if name in _TINY_HEADS:
            return self._write_tiny_pair(name)
        if name == "large" and args.target:
            return Pair(str(local_folder(args.target)), str(local_folder(args.head)))
        if self.rehearses and not args.small_target:
            return self.pair("tiny")
        names = args.small_target or TARGET, args.small_head or str(HEAD)
        return Pair(*(str(local_folder(each)) for each in names))

    def _write_tiny_target(self, family: str) -> tiny.Target:
        target = tiny.Target(self.new_folder(), family, head_dim=_HEAD_DIM, **_TINY_TARGETS[family])
        if ON_CUDA:  # SGLang builds GPT-OSS in its config's dtype, whatever --dtype says
            copy.deepcopy(target.model).bfloat16().save_pretrained(target.folder)
        return target

    def _write_tiny_pair(self, name: str) -> Pair:
        family, changes = _TINY_HEADS[name]
        target = self._tiny_target(family)
        head = tiny.TrainedHead(self.new_folder(), target, head_dim=_HEAD_DIM, **changes).folder
        if name == "narrow":  # as published: nothing says how wide the target is
            keys = ("target_hidden_size", "num_aux_hidden_states", "eagle_config")
            head = tiny.edited_copy(head, head / "bare", lambda values: tiny.without(values, *keys))
        return Pair(str(target.folder), str(head))
