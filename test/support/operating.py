"""What an operator does to a running server: commands, a scrape, and load in the background."""

import contextlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from io import StringIO
from types import SimpleNamespace

import httpx
from prometheus_client.parser import text_string_to_metric_families

from sgl_eagle3.cli.main import main
from sgl_eagle3.traffic.segments import Folder, Reader, newest_first
from support.eagle import ADMIN


def command(name, server, *arguments, key=ADMIN[1]):
    """Runs it in this process."""
    words = [name, server.url, *map(str, arguments), *(("--api-key", key) if key else ())]
    out, err = StringIO(), StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(words)
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


def report(name, server, *arguments, **how):
    return json.loads(command(name, server, *arguments, "--json", **how).out)


def scrape(server, name, **labels):
    """The samples of `sglang:name` that have these labels."""
    text = httpx.get(f"{server.url}/metrics", follow_redirects=True).text
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return [s for s in samples if s.name == f"sglang:{name}" and labels.items() <= s.labels.items()]


def metric(server, name, **labels):
    [sample] = scrape(server, f"eagle3_{name}", **labels)
    return sample.value


def answer(server, prompts, tokens, temperature=0):
    settings = {"temperature": temperature, "max_new_tokens": tokens, "ignore_eos": True}
    return server.generate(input_ids=prompts, sampling_params=settings)


def read_newest_first(folder, target):
    reader = Reader(Folder(folder), target)
    return newest_first(reader.segments(), reader.page)


def until(condition, meanwhile=lambda: time.sleep(0.1), seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "that did not happen in time"
        meanwhile()
    return value


@contextlib.contextmanager
def unchanged_replies(server, prompts, tokens):
    """Keeps a request for each prompt in flight, and holds every reply to the first."""
    expected, is_over = answer(server, prompts, tokens), threading.Event()
    replies = []

    def keep_asking(prompt, first):
        while not is_over.is_set():
            [reply] = answer(server, [prompt], tokens)
            assert reply["output_ids"] == first["output_ids"]
            replies.append(reply)

    with ThreadPoolExecutor(len(prompts)) as pool:
        clients = [pool.submit(keep_asking, *each) for each in zip(prompts, expected, strict=True)]
        try:
            yield replies
        finally:
            is_over.set()
    for client in clients:
        client.result()
