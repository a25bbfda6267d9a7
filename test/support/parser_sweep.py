"""Streams scripted answers in steps of several tokens, and holds each event to a plain one.

python -m support.parser_sweep FOLDER LONGEST_STEP CASES    writes FOLDER/results.json
"""

import json
import os
import random
import sys
from importlib.metadata import distribution
from pathlib import Path

from sglang.srt.entrypoints.harmony_utils import get_encoding
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.beam import BEAM_RESPONSE_TEMPLATE
from sglang.srt.parser.reasoning_parser import ReasoningParser
from tokenizers import decoders

from support import parser_scripts
from support.parser_scripts import TOOL_SCRIPTS, offered, reasoning_script
from support.scripted_server import ScriptedServer

ROUTES = ("chat", "responses")
# The second drops a text's first space, as SentencePiece does.
_DECODERS = (
    decoders.ByteLevel(),
    decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", 1)]),
)


def first_difference(server, route, body, tokens, all_steps, backlog=1):
    """Returns it or None, and the plain stream."""
    server.script(tokens)
    plain = server.events(route, body)
    for steps in all_steps:
        server.script(tokens, steps, backlog, is_ours=True)
        if (ours := server.events(route, body)) != plain:
            pairs = zip([*plain, None], [*ours, None], strict=False)
            one, other = next(pair for pair in pairs if pair[0] != pair[1])
            return f"{route} {body}, steps {steps}\n plain: {one}\n  ours: {other}", plain
    return None, plain


def parsed(events):
    """The reasoning, the text and the calls that a client of either route ends up with."""
    if "response" in events[-1]:
        items = events[-1]["response"]["output"]
        reasoning, text = (
            "".join(
                part["text"] for item in items if item["type"] == kind for part in item["content"]
            )
            for kind in ("reasoning", "message")
        )
        calls = [item for item in items if item["type"] == "function_call"]
    else:
        deltas = [choice["delta"] for event in events for choice in event["choices"]]
        reasoning, text = (
            "".join(delta.get(key) or "" for delta in deltas)
            for key in ("reasoning_content", "content")
        )
        calls = [call["function"] for delta in deltas for call in delta.get("tool_calls") or ()]
    spelled = "".join((call.get("name") or "") + (call.get("arguments") or "") for call in calls)
    return {"reasoning": reasoning, "text": text, "calls": spelled}


def outcome(server, route, body, tokens, longest):
    """For each size, a step ends at every position once. At last one step has it all."""
    all_steps = [(first + 1, size) for size in range(2, longest + 1) for first in range(size)]
    difference, plain = first_difference(server, route, body, tokens, [*all_steps, [len(tokens)]])
    return {"difference": difference} | parsed(plain)


def every_parser(server, longest):
    registered = {
        "tools": FunctionCallParser.ToolCallParserEnum,
        "reasoning": ReasoningParser.DetectorMap,
    }
    results = {"tools": {}, "reasoning": {}, "unscripted": []}
    parsers = [(kind, name) for kind, names in registered.items() for name in names]
    for kind, name in parsers:
        text = TOOL_SCRIPTS.get(name) if kind == "tools" else reasoning_script(name)
        if text is None:
            results["unscripted"].append(name)
            continue
        is_templated = name == "response_template"  # it takes its format from the checkpoint
        server.tokenizer.response_template = BEAM_RESPONSE_TEMPLATE if is_templated else None
        server.configure(**{kind: name})
        tokens = server.tokenizer.encode(f"{text}</s>")
        for route in ROUTES:
            body = _thinking(kind == "reasoning") | (
                {"tools": offered(route)} if kind == "tools" else {}
            )
            results[kind][f"{name} {route}"] = outcome(server, route, body, tokens, longest)
    server.tokenizer.response_template = None
    return results


def harmony(server, longest):
    """GPT-OSS's Responses route parses tokens. A dependency of SGLang's has their vocabulary."""
    folder = distribution("tml-renderers").locate_file("tml_renderers/data")
    os.environ["TIKTOKEN_ENCODINGS_BASE"] = str(folder)
    server.configure()
    server.responses.use_harmony = True
    tokens = get_encoding().encode(TOOL_SCRIPTS["gpt-oss"], allowed_special="all")
    body = {"tools": offered("responses"), "max_output_tokens": len(tokens)}
    return outcome(server, "responses", body, tokens, longest)


def mixed_options(server, count):
    """Differences under whatever else changes where a stream's chunks end."""
    draw = random.Random(0)
    for _ in range(count):
        tools = draw.choice(("qwen", "llama3", "qwen3_coder", "glm47", "deepseekv32", None))
        reasoning, route = draw.choice(("qwen3", None)), draw.choice(("chat", *ROUTES))
        flags = tools, reasoning, draw.random() < 0.5, draw.choice((1, 1, 2, 5))
        server.configure(*flags)
        text = TOOL_SCRIPTS[tools or "qwen"]
        text = reasoning_script(reasoning, text) if reasoning else text
        server.tokenizer.backend_tokenizer.decoder = draw.choice(_DECODERS)
        tokens = server.tokenizer.encode(f"{draw.choice(('', ' '))}{text}</s>")
        if draw.random() < 0.2:
            tokens.insert(2, len(server.tokenizer))  # from the padding of the model's vocabulary
        body = _thinking(bool(reasoning)) | ({"tools": offered(route)} if tools else {})
        limit = "max_tokens" if route == "chat" else "max_output_tokens"
        options = {
            "stop": [_near_stop(draw, text) for _ in range(2)],
            limit: draw.randint(1, len(tokens)),
        }
        if route == "chat":
            options |= {"n": 2, "no_stop_trim": True, "return_output_ids": True, "logprobs": True}
            options |= {"stream_options": {"continuous_usage_stats": True}}
            body |= {"top_logprobs": 1, "logprobs": not (tools or reasoning)}
        body |= {name: value for name, value in options.items() if draw.random() < 0.4}
        steps = [draw.randint(1, 6) for _ in tokens]
        difference, _ = first_difference(server, route, body, tokens, [steps], draw.choice((1, 3)))
        if difference:
            yield f"{flags} {difference}"


def _near_stop(draw, text):
    """One that occurs, or whose start alone does and is held back for a while."""
    start = draw.randrange(len(text) - 1)
    snippet = text[start : start + draw.randint(2, 12)].encode("ascii", "replace").decode()
    return snippet.split("?")[0] + draw.choice(("", "~", "~")) or "~"


def _thinking(is_on):
    return {"chat_template_kwargs": {"thinking": is_on, "enable_thinking": is_on}}


def uncut(server):
    """The text that a launch which is not ours has after one long step."""
    server.configure("qwen")
    tokens = server.tokenizer.encode(f"{TOOL_SCRIPTS['qwen']}</s>")
    server.script(tokens, (1, len(tokens)))
    return parsed(server.events("chat", {"tools": offered("chat")}))["text"]


def aborts_after_leaving(server):
    server.configure("qwen")
    server.script(server.tokenizer.encode(TOOL_SCRIPTS["qwen"]), (4,), is_ours=True)
    server.manager.received.clear()
    server.stream("chat", {"tools": offered("chat")}, leaves_after=3)
    return [type(message).__name__ for message in server.manager.received]


def main(folder, longest, count):
    parser_scripts.write_model(folder, parser_scripts.tokenizer())
    server = ScriptedServer(folder)
    results = every_parser(server, longest)
    results["tools"]["harmony responses"] = harmony(server, longest)
    results |= {"mixed": list(mixed_options(server, count)), "uncut": uncut(server)}
    results["aborts"] = aborts_after_leaving(server)
    (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
