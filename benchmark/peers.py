"""Other engines, as `bench` drives them: 16-bit weights, our threads, one request at a time."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import torch
from transformers import AutoModelForCausalLM

from sgl_eagle3.servers.client import Answer, TokenIds, loopback
from sgl_eagle3.servers.sampling import Sampling
from sgl_eagle3.servers.server import kill_group, reserved_port, spawn_group

WEIGHTS = ("f16", "bf16", "q8_0")  # the last is lossy
DRAFTS = {
    "no drafts": "",
    "our head": "--spec-type draft-eagle3 --model-draft {folder}/head.gguf --spec-draft-n-max 2",
    "n-grams": "--spec-type ngram-simple",
    # The defaults wait for a match of 12 tokens, and then draft 48.
    "short n-grams": "--spec-type ngram-simple "
    "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7",
}


class Transformers:
    def __init__(self, name: str, folder: str, **options: int) -> None:
        self.name, self._options = name, options
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)

    def answer(
        self, prompt: TokenIds, max_new_tokens: int, cache_salt: str, sampling: Sampling
    ) -> Answer:
        assert sampling.is_greedy
        clock, inputs = _Clock(), torch.tensor([prompt])
        [text] = self._model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            streamer=clock,
            **self._options,
        )
        start, first, *_, end = clock.times
        return Answer(text[len(prompt) :].tolist(), 0, [], first - start, end - start)


class _Clock:
    """A streamer, which `generate` gives the prompt and then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: object = None) -> None:
        self.times.append(time.perf_counter())

    end = put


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
