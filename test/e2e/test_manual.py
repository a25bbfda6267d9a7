"""Runs each page's commands in their order, with tiny models in the place of the reader's."""

import contextlib
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sgl_eagle3.cli.demo import TARGET
from sgl_eagle3.cli.main import main
from sgl_eagle3.servers import fork_server
from support import eagle
from support.manual import PAGES, commands
from support.operating import answer, until

pytestmark = pytest.mark.slow

LAUNCH = ["python", "-m", "sglang.launch_server"]
SERVED, PLAIN, ROUTER = "localhost:30000", "localhost:30001", "router:30000"
# These install the project, test it or measure it.
NOT_RUN = ("make ", "pip ", ". .venv/", ".venv/bin/", "PYTHONPATH=", "python benchmark/", "sh ")
IN_THIS_FOLDER = ("traffic", "heads/current", "blank")
KEY = "from-the-manual"
# Other tests turn these off.
DEFAULTS = {"SGL_EAGLE3_LOOKUP": "auto", "SGL_EAGLE3_GOVERNOR": "auto"}
SMALL_SERVER = ["--max-total-tokens", 4096, *eagle.GRAPHS]
# The last of a repeated option wins.
SMALLER = {
    "bench": ["--limit=2", "--max-new-tokens=8"],
    "train": ["--max-new-tokens=16", "--epochs=1"],
}
SMALLER_VALUES = {"--context-tokens": "64", "--nproc-per-node": "2", "--tp-size": "2"}


def runnable(page):
    return [words for words in commands(page) if not " ".join(words).startswith(NOT_RUN)]


class Reader:
    """Follows one page. A launch line runs as it is written, and replaces the server."""

    def __init__(self, launch, head, weak_head, monkeypatch):
        self.launch, self.head, self.export = launch, head, monkeypatch.setenv
        self.servers, self.served = contextlib.ExitStack(), None
        self.exported = {}
        served_line = LAUNCH + eagle.flags(head.target, head)
        self.stand_ins = {
            **dict.fromkeys(("TARGET", TARGET, "openai/gpt-oss-120b"), head.target.folder),
            # The weak head leaves `learn` something to gain.
            "HEAD": weak_head.folder,
            **dict.fromkeys(("OTHER_HEAD", "$(sgl-eagle3 demo --print-head)"), head.folder),
            "$(cat serve.sh)": shlex.join(map(str, served_line)),
        }
        launch_file = {"speculative-algorithm": "EAGLE3"}
        launch_file["speculative-draft-model-path"] = str(head.folder)
        Path("launch.yaml").write_text(json.dumps(launch_file))
        Path("chats.jsonl").write_text("".join(f'"question {n}"\n' for n in range(40)))

    def run(self, line):
        words = [str(self.stand_ins.get(word, word)).replace("$KEY", KEY) for word in line]
        words = [
            SMALLER_VALUES.get(before, word)
            for before, word in zip(["", *words], words, strict=False)
        ]
        if words[:3] == LAUNCH:
            return self.serve(words[3:])
        words = list(map(self.filled_in, words))
        if words[0] == "export":
            name, value = words[1].split("=")
            self.export(name, value)
            self.exported[name] = value
        elif words[0] == "curl":
            subprocess.run([*words, "--fail-with-body"], check=True)
        elif words[0] == "torchrun":
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
            subprocess.run([*torchrun, *words[1:], *SMALLER["train"], "--steps=2"], check=True)
        else:
            program, command, *arguments = words
            assert program == "sgl-eagle3"
            if command == "learn":
                self.send_traffic()
            elif command == "bench" and "--url" not in words:
                arguments += ["--stock-shapes=1/1/2", *map(str, SMALL_SERVER)]
            assert main([command, *arguments, *SMALLER.get(command, [])]) == 0, line

    def serve(self, flags):
        self.servers.close()
        # Servers are forked from a process in another folder.
        flags = [Path(each).absolute() if each in IN_THIS_FOLDER else each for each in flags]
        self.served = self.servers.enter_context(self.launch(*flags, env=DEFAULTS | self.exported))
        assert eagle.status(self.served)["mode"] == "graph"

    def filled_in(self, word):
        if PLAIN in word:  # the two servers of `bench --url` are the reader's own
            self.serve(eagle.flags(self.head.target, self.head))
            return self.servers.enter_context(self.launch(*eagle.flags(self.head.target))).url
        # test_fleet.py has a real router.
        return re.sub(f"{SERVED}|{ROUTER}", lambda _: self.served.url.removeprefix("http://"), word)

    def send_traffic(self):
        prompts = torch.randint(200, (300, 6), generator=torch.Generator().manual_seed(0))
        answer(self.served, prompts.tolist(), 24)
        until(lambda: eagle.status(self.served)["recording"]["written"] >= len(prompts))


@pytest.mark.parametrize("page", list(filter(runnable, PAGES)), ids=lambda page: page.name)
def test_every_command_succeeds(page, launch, head, head_of, tmp_path, monkeypatch):
    monkeypatch.setattr(fork_server, "quickest_spawn", lambda: contextlib.nullcontext(launch.fork))
    monkeypatch.setattr("os.nice", lambda _: 0)
    monkeypatch.chdir(tmp_path)
    reader = Reader(launch, head, head_of("llama", updates=15), monkeypatch)
    with reader.servers:
        for line in runnable(page):
            reader.run(line)
    torch.set_flush_denormal(False)  # `learn` sets it for its process
