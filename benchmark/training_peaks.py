"""The peaks of a whole `train` run at GPT-OSS's widths, beside what its first line promises.

The target is random. It has few layers and experts, which the trainer never holds.
Writes results/training_peaks.json.
"""

import contextlib
import json
import os
import random
import string
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from machine import GIB, in_new_process, save
from transformers import AutoModelForCausalLM, GptOssConfig

from sgl_eagle3.testing.models import byte_tokenizer

TEXTS, PROMPT_TOKENS, NEW_TOKENS = 10, 1000, 8
OPTIONS = [
    *("--engine=sglang", "--taps=1,2,3", "--epochs=1", f"--max-new-tokens={NEW_TOKENS}"),
    *("--max-prompt-tokens=1024", "--dtype=float32", "--disable-cuda-graph"),
]
SAMPLE_SECONDS = 0.1


def write_target(folder: Path) -> None:
    config = GptOssConfig(
        num_hidden_layers=4, num_local_experts=2, num_experts_per_tok=1, experts_per_token=1
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.uniform_(-0.03, 0.03)
    model.save_pretrained(folder)
    # SGLang builds the router in the config's type, and 16-bit experts are slow on most CPUs.
    config.dtype = torch.float32
    config.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)


def disk_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.lstat(Path(parent, name)).st_size
    return total


def own_bytes(process: psutil.Process) -> int:
    """Without the pages that are mapped from files, which Linux takes back when it needs them."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def measure(work: Path) -> dict[str, object]:
    out, temporary, log = work / "head", work / "temporary", work / "log"
    temporary.mkdir()
    words = ["train", work / "target", "--prompts", work / "prompts.txt", "--out", out, *OPTIONS]
    env = os.environ | {"TMPDIR": str(temporary), "TIKTOKEN_ENCODINGS_BASE": str(work)}
    peaks, at_the_first_line = dict.fromkeys(("memory", "temporary", "disk"), 0), 0
    with (
        log.open("w") as said,
        psutil.Popen([sys.executable, "-um", "sgl_eagle3", *words], env=env, stdout=said) as run,
    ):
        while run.poll() is None:
            now = (own_bytes(run), disk_bytes(temporary), disk_bytes(out))
            peaks = {name: max(peaks[name], each) for name, each in zip(peaks, now, strict=True)}
            at_the_first_line = at_the_first_line or now[0] * bool(log.stat().st_size)
            time.sleep(SAMPLE_SECONDS)
    if run.returncode:
        raise SystemExit(log.read_text())
    return {
        "first_line": log.read_text().splitlines()[0].replace(str(temporary), "TMPDIR").strip(),
        "peak_gib": {name: round(size / GIB, 3) for name, size in peaks.items()},
        "memory_at_the_first_line_gib": round(at_the_first_line / GIB, 3),
    }


def main() -> None:
    rng = random.Random(0)
    prompts = ("".join(rng.choices(string.ascii_letters, k=PROMPT_TOKENS)) for _ in range(TEXTS))
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(write_target, Path(folder, "target"))
        Path(folder, "prompts.txt").write_text("\n".join(prompts))
        results = {"texts": TEXTS, "options": OPTIONS, **measure(Path(folder))}
    save("training_peaks", results)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
