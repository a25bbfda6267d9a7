"""A stand-in for `sglang.launch_server` that starts at once, for testing whatever drives one.

Tokens are code points, and the answer is the prompt repeated. A speculative step gives three
tokens. The head's folder name selects a fault. Requests are appended to the file $JOURNAL.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FINDING = {"code": "fc-width", "level": "error", "message": "too \x1b[2J wide", "remedy": "swap it"}
CONTEXT_LENGTH = 100


def record(**entry):
    with open(os.environ["JOURNAL"], "a") as journal:
        journal.write(json.dumps({"server": kind, **entry}) + "\n")


def answer(prompt, length):
    steps = -(-(length - 1) // 3)
    speculated = {"spec_verify_ct": steps, "spec_correct_drafts_histogram": [0, 0, steps]}
    meta_info = speculated if head else {}
    if head == "aborts":
        meta_info["finish_reason"] = {"type": "abort", "message": "no room"}
    tokens = list(itertools.islice(itertools.cycle(prompt), length))
    return {"output_ids": tokens, "text": "".join(map(chr, tokens)), "meta_info": meta_info}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        state = {"mode": "graph", "findings": []}
        has_tree = "--speculative-num-steps" in sys.argv
        if head == "unusable" or (head == "falls-back-with-a-tree" and has_tree):
            state = {"mode": "plain", "findings": [FINDING]}
        self.reply({"internal_states": [{"eagle3": state} if kind == "ours" else {}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        path = self.path.partition("?")[0]
        record(path=path, body=body)
        if path == "/tokenize":
            self.reply({"tokens": list(map(ord, body["messages"][-1]["content"]))})
        elif path == "/detokenize":
            self.reply({"text": ["".join(map(chr, tokens)) for tokens in body["tokens"]]})
        elif path == "/generate":
            self.generate(body, body["input_ids"], body["sampling_params"]["max_new_tokens"])
        else:
            self.reply({})

    def generate(self, body, prompts, length):
        if head == "dies":
            print("RuntimeError: bad kernel", flush=True)
            os._exit(1)
        if not body.get("stream"):
            self.reply([answer(prompt, length) for prompt in prompts])
        elif len(prompts) > CONTEXT_LENGTH:
            self.reply({"error": {"message": "longer than the context"}}, status=400)
        else:
            time.sleep(0.01 if head else 0.05)
            interval = max(3, body["sampling_params"]["stream_interval"])
            updates = [answer(prompts, so_far) for so_far in [*range(1, length, interval), length]]
            events = [json.dumps(update, ensure_ascii=False) for update in updates] + ["[DONE]"]
            self.reply("".join(f"data: {event}\n\n" for event in events))

    def reply(self, content, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--speculative-draft-model-path", default="")
    args, _ = parser.parse_known_args()
    head = os.path.basename(args.speculative_draft_model_path)
    kind = "plain" if not head else "stock" if os.environ.get("SGL_EAGLE3") == "0" else "ours"
    scheduler = subprocess.Popen(["sleep", "120"])
    record(flags=sys.argv[1:], pids=[os.getpid(), scheduler.pid])
    if head == "crashes" or (head, kind) == ("needs-us", "stock"):
        raise ValueError("no such tensor")
    if head == "hangs":
        scheduler.wait()
    ThreadingHTTPServer((args.host, args.port), Handler).serve_forever()
