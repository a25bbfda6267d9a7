"""llama.cpp as `bench` drives it: with our threads, and one request at a time."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import torch

from sgl_eagle3.servers.client import Answer, Sampling, TokenIds
from sgl_eagle3.servers.connection import loopback
from sgl_eagle3.servers.server import kill_group, reserved_port, spawn_group

WEIGHTS = ("f16", "bf16", "q8_0")  # the last is lossy
DRAFTS = {
    "no drafts": "",
    "our head": "--spec-type draft-eagle3 --model-draft {folder}/head.gguf --spec-draft-n-max 2",
    # The defaults wait for a match of 12 tokens, and then draft 48, which is slower.
    "short n-grams": "--spec-type ngram-simple "
    "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7",
}


class LlamaCpp:
    def __init__(self, name: str, http: httpx.Client) -> None:
        self.name, self._http = name, http

    def answer(
        self, prompt: TokenIds, max_new_tokens: int, cache_salt: str, sampling: Sampling
    ) -> Answer:
        assert sampling.is_greedy
        body = {"prompt": prompt, "n_predict": max_new_tokens, "return_tokens": True}
        greedy = {"temperature": 0, "top_k": 1, "samplers": ["top_k"]}
        start = time.perf_counter()
        reply = self._http.post("/completion", json=body | greedy).raise_for_status().json()
        seconds = time.perf_counter() - start
        return Answer(
            reply["tokens"], 0, [], seconds - reply["timings"]["predicted_ms"] / 1e3, seconds
        )


@contextlib.contextmanager
def llama_cpp(folder: Path, weights: str, drafts: str) -> Iterator[LlamaCpp]:
    """`folder` is what build_llama_cpp.sh made."""
    with (
        reserved_port() as port,
        httpx.Client(base_url=loopback(port), timeout=600, trust_env=False) as http,
    ):
        flags = f"--host 127.0.0.1 --port {port} --threads {torch.get_num_threads()} --parallel 1"
        # With no cache in RAM it keeps the last prompt alone, so a repeat finds no stored answer.
        flags += " --ctx-size 4096 --cache-ram 0"
        command = [f"{folder}/build/bin/llama-server", "--model", f"{folder}/{weights}.gguf"]
        command += [*flags.split(), *(f.format(folder=folder) for f in DRAFTS[drafts].split())]
        process = spawn_group(command, {}, folder / "server.log")
        try:
            while not _is_up(http):
                if process.poll() is not None:
                    raise SystemExit(f"llama-server exited; see {folder / 'server.log'}")
                time.sleep(0.2)
            yield LlamaCpp(f"llama.cpp, {weights}, {drafts}", http)
        finally:
            kill_group(process.pid)
            process.wait()


def _is_up(http: httpx.Client) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return http.get("/health").is_success
    return False
