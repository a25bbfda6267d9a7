"""Measures what cutting a stream into tokens costs the process that serves HTTP.

The model is a script, with SmolLM2's tokenizer, and nothing is written to a socket. The scheduler's
and the detokenizer's work on the outputs is left out. Writes results/streams.json.
"""

import statistics
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from machine import save
from transformers import AutoTokenizer

from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import TARGET

sys.path.append(str(Path(__file__).parents[1] / "test"))
from support import parser_scripts
from support.scripted_server import ScriptedServer

TOKENS, STREAMS, REPEATS = 500, 4, 5
# For each case: the tokens of a step, whether the launch is ours, and whether tools are offered.
CASES = {
    "plain, with tools": (1, False, True),
    "uncut, with tools": (3, False, True),
    "ours, with tools": (3, True, True),
    "plain, without tools": (1, False, False),
    "uncut, without tools": (3, False, False),
    "ours, without tools": (3, True, False),
}


def microseconds(server: ScriptedServer, tokens: list[int], case: str) -> float:
    step, is_ours, has_tools = CASES[case]
    server.script(tokens, (1, step), is_ours=is_ours)
    body = {"max_tokens": TOKENS} | ({"tools": parser_scripts.offered("chat")} if has_tools else {})
    start = time.process_time() - server.seconds_upstream
    for _ in range(STREAMS):
        server.stream("chat", body)
    return (time.process_time() - server.seconds_upstream - start) / STREAMS / TOKENS * 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        parser_scripts.write_model(folder, AutoTokenizer.from_pretrained(local_folder(TARGET)))
        server = ScriptedServer(folder)
        server.configure("qwen")
        tokens = server.tokenizer.encode((Path(__file__).parents[1] / "README.md").read_text())
        rounds = [
            [microseconds(server, tokens, case) for case in CASES] for _ in range(REPEATS + 1)
        ]
    columns = zip(CASES, zip(*rounds[1:], strict=True), strict=True)  # the first round warms up
    medians = {case: round(statistics.median(times), 1) for case, times in columns}
    print(medians)
    save("streams", {"sglang": version("sglang"), "microseconds_per_token": medians})


if __name__ == "__main__":
    main()
