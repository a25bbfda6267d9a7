"""Chats with tools, reasoning and media, in the layouts that logs and data sets have."""

import json

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from sgl_eagle3.bench.context import with_context
from sgl_eagle3.errors import UserError
from sgl_eagle3.prompts import BadRow, as_request, read_prompts, scan_prompts
from sgl_eagle3.prompts.conversations import to_conversation
from sgl_eagle3.prompts.messages import UnusableRow
from support.agent_chats import CLOCK, TOOLS, call, messages

ASK, CALLING, RESULT, ANSWER = messages()
ID, OSLO, QUESTION = "call00001", {"city": "Oslo"}, ASK["content"]
SAID = {"role": "assistant", "content": "Half past nine."}
CHATML = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello.<|im_end|>\n"


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def part(kind, **more):
    return {"type": kind, **more}


@pytest.fixture
def scan(tmp_path):
    def scan(*rows, whole=True):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return scan_prompts(tmp_path / "rows.jsonl", whole)

    return scan


WITH_IDS = {
    "openai": {"messages": [ASK, CALLING | {"content": None}, RESULT, ANSWER], "tools": TOOLS},
    "as json text": {"chat": json.dumps(messages()), "tools": json.dumps([CLOCK])},
    "request and response": {
        "request": {"body": {"messages": [ASK, CALLING, RESULT], "tools": TOOLS}},
        "response": {"choices": [{"message": SAID | {"reasoning": "Say it."}}]},
    },
    "anthropic": {
        "tools": [{"input_schema" if k == "parameters" else k: v for k, v in CLOCK.items()}],
        "messages": [
            ASK,
            turn(
                "assistant",
                [
                    part("thinking", thinking="Look it up."),
                    part("tool_use", id=ID, name="clock", input=OSLO),
                ],
            ),
            turn("user", [part("tool_result", tool_use_id=ID, content="0930")]),
        ],
        "response": turn(
            "assistant", [part("thinking", thinking="Say it."), part("text", text=SAID["content"])]
        ),
    },
    "responses": {
        "tools": [part("function", **CLOCK)],
        "input": [
            turn("user", [part("input_text", text=QUESTION)]),
            part("reasoning", summary=[part("summary_text", text="Look it up.")]),
            part("function_call", id="fc_1", call_id=ID, name="clock", arguments=json.dumps(OSLO)),
            part("function_call_output", call_id=ID, output="0930"),
        ],
        "output": [part("reasoning", content=[part("reasoning_text", text="Say it.")]), SAID],
    },
}
WITHOUT_IDS = {
    "sharegpt": {
        "functions": [CLOCK],
        "conversations": [
            {"from": "human", "value": QUESTION},
            {"from": "assistant_analysis", "value": "Look it up."},
            {"from": "function_call", "value": json.dumps({"name": "clock", "arguments": OSLO})},
            {"from": "observation", "value": "0930"},
            {"from": "assistant_analysis", "value": "Say it."},
            {"from": "assistant_final", "value": SAID["content"]},
        ],
    },
    "harmony": {
        "messages": [
            ASK | {"tools": TOOLS},
            turn("assistant", "Look it up.", channel="analysis"),
            turn("assistant", json.dumps(OSLO), channel="commentary", recipient="functions.clock"),
            turn("functions.clock", "0930", recipient="assistant"),
            SAID | {"thinking": "Say it.", "channel": "final"},
        ],
    },
    "gemini": {
        "tools": [{"functionDeclarations": [CLOCK]}],
        "contents": [
            {"role": "user", "parts": [{"text": QUESTION}]},
            {
                "role": "model",
                "parts": [
                    {"text": "Look it up.", "thought": True},
                    {"functionCall": {"name": "clock", "args": OSLO}},
                ],
            },
            {"role": "user", "parts": [{"functionResponse": {"response": "0930"}}]},
            {"role": "model", "parts": [{"text": "Say it.", "thought": True}, "Half past nine."]},
        ],
    },
}


@pytest.mark.parametrize("layout", [*WITH_IDS, *WITHOUT_IDS])
def test_every_layout_of_an_agents_chat_gives_the_same_request(scan, layout):
    row, expected = (WITH_IDS | WITHOUT_IDS)[layout], messages()
    if layout in WITHOUT_IDS:
        del expected[1]["tool_calls"][0]["id"], expected[2]["tool_call_id"]
    found = scan(row)
    assert (found.bad_rows, found.left_out) == ([], [])
    assert as_request(found.conversations[0]) == {"messages": expected, "tools": TOOLS}
    [opening] = scan(row, whole=False).conversations
    assert as_request(opening) == {"messages": [ASK], "tools": TOOLS}


def test_a_plain_chat_is_spelt_as_the_digests_of_stored_runs_expect(scan):
    turns = [{"content": "Hi", "role": "user", "name": "Ann"}, SAID | {"tool_calls": None}]
    found = scan({"id": "a", "messages": turns, "tools": [], "finish_reason": "stop"})
    assert repr(found.conversations) == (
        "[[{'role': 'user', 'content': 'Hi'}, {'role': 'assistant', 'content': 'Half past nine.'}]]"
    )
    assert found.left_out == []


@pytest.mark.parametrize(
    ("row", "options"),
    [
        (
            {"messages": [turn("assistant_reasoning_effort", "low"), ASK]},
            {"reasoning_effort": "low"},
        ),
        ({"input": QUESTION, "reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}),
        (
            {"query": QUESTION, "enable_thinking": False},
            {"chat_template_kwargs": {"enable_thinking": False}},
        ),
        ({"text": QUESTION, "tools": TOOLS, "tool_choice": "none"}, {}),
        (
            {"prompt": QUESTION, "tools": [{"name": "x"}, CLOCK], "tool_choice": TOOLS[0]},
            {"tools": TOOLS},
        ),
    ],
)
def test_options_that_change_the_prompt_are_kept(scan, row, options):
    assert as_request(scan(row).conversations[0]) == {"messages": [ASK], **options}


def test_reasoning_beside_an_answer_belongs_to_it(scan):
    row = {"problem": QUESTION, "reasoning": "Say it.", "answer": SAID["content"]}
    assert scan(row).conversations == [[ASK, ANSWER]]


IMAGE = turn("user", [part("image_url", image_url={"url": "a.png"})])
BROKEN_CALL = turn("assistant", "", function_call={"name": "clock", "arguments": '{"city'})


@pytest.mark.parametrize(
    ("row", "kept", "named"),
    [
        ({"question": QUESTION, "img_path": "chart"}, [ASK], "the media under 'img_path'"),
        ({"question": QUESTION, "file\x1b": ["a.JPG"]}, [ASK], "the media under 'file\\x1b'"),
        ({"messages": [ASK | {"images": ["x"]}]}, [ASK], "the media under 'images'"),
        ({"question": QUESTION, "context": "A tale"}, [ASK], "the field 'context'"),
        ({"prompt": QUESTION, "tools": "hammer"}, [ASK], "the tools, since"),
        ({"prompt": QUESTION, "tools": [part("web_search")]}, [ASK], "not a named function"),
        ({"messages": [ASK], "answer": "7"}, [ASK], "an answer beside the list"),
        ({"messages": [ASK, SAID, IMAGE, SAID]}, [ASK, SAID], "other than text (image_url)"),
        ({"messages": [ASK, BROKEN_CALL, RESULT]}, [ASK], "'arguments' is not valid JSON"),
        ({"messages": [ASK, turn("analysis", "Hm")]}, [ASK], "reasoning has no answer"),
        ({"messages": [ASK, part("reasoning"), SAID]}, [ASK, SAID], "without its text"),
        ({"messages": [ASK, SAID, ASK]}, [ASK, SAID, ASK], "last message, which has no answer"),
        ({"messages": [ASK, turn("bot", "Hi")]}, [ASK, turn("bot", "Hi")], "the role 'bot'"),
    ],
)
def test_what_cannot_be_used_is_named(scan, row, kept, named):
    found = scan(row)
    assert found.conversations == [kept]
    [(line, reason)] = [(each.line, each.reason) for each in found.left_out]
    assert line == 1 and named in reason


def test_what_is_left_out_is_counted_in_one_warning(scan, tmp_path, caplog):
    scan({"prompt": "a"}, *[{"prompt": "b", "audio": "b.wav"}] * 3)
    read_prompts(tmp_path / "rows.jsonl")
    [warning] = caplog.messages
    assert "in 3, first on line 2: the media under 'audio'" in warning


def test_a_row_cannot_bring_a_template(scan):
    [bad] = scan({"prompt": "a", "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}).bad_rows
    assert "never run" in bad.reason


def test_parquets_padding_and_embedded_images_stay_out_of_a_chat(tmp_path):
    other = {"name": "alarm", "parameters": {"type": "object", "required": ["at"]}}
    rows = [{"dialog": [ASK], "tools": [tool], "image": b"\xff"} for tool in (CLOCK, other)]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    found = scan_prompts(tmp_path / "rows.parquet")
    assert as_request(found.conversations[0]) == {"messages": [ASK], "tools": TOOLS}
    assert found.left_out[0] == BadRow(1, "the media under 'image', since only text is read")


def test_templated_text_is_told_from_a_prompt_about_a_template(scan):
    about = "<|im_start|> means what?"
    rows = [{"text": CHATML, "tags": ["a"]}, {"prompt": CHATML}, {"prompt": about}]
    templated = [turn("user", CHATML, templated="whole")]
    assert scan(*rows).conversations == [templated, templated, [turn("user", about)]]
    assert scan(rows[0]).conversations == [templated]


def test_bench_puts_no_context_before_templated_text(scan):
    with pytest.raises(UserError, match="leave out --context-tokens"):
        with_context(None, scan({"text": CHATML}).conversations, "A tale", 1)


def test_a_templated_chat_is_not_cut_into_lines(tmp_path):
    (tmp_path / "chats.txt").write_text(CHATML)
    with pytest.raises(UserError, match="holds templated text"):
        read_prompts(tmp_path / "chats.txt")


@pytest.mark.parametrize(
    ("name", "text", "bad_lines"),
    [
        ("p.csv", "```csv\r\nprompt\r\na\r\nb\r\n```\r\n", []),
        ("p.csv", "Here you are:\n```\nprompt\na\nb\n```\n\nAnything else?\n", [8]),
        ("p.md", "\n```csv\nprompt,id\na,1\n,2\nb,3\n```", [5]),
        ("p.md", "Here you are:\r\n```csv\r\nprompt\r\na\r\nb\r\n```\r\n", []),
        ("p.txt", "a\n```\nb\n```\n", [2, 4]),
        ("p.json", '~~~json\n[\n"a",\n"b"\n]\n~~~\n', []),
        ("p.txt", "```\na\nb\n```\n", []),
    ],
)
def test_a_markdown_fence_is_no_prompt(tmp_path, name, text, bad_lines):
    (tmp_path / name).write_bytes(text.encode())
    found = scan_prompts(tmp_path / name)
    assert found.conversations == [[turn("user", "a")], [turn("user", "b")]]
    assert [row.line for row in found.bad_rows] == bad_lines


@pytest.mark.parametrize(
    ("row", "whole", "is_named"),
    [
        ({"question": "Why?", "passage": "Because."}, False, True),
        ({"problem": "1 + 1", "solution": "2"}, True, True),
        ({"problem": "1 + 1", "solution": "2"}, False, False),
        ({"prompt": "Hi", "chosen": "Hello"}, True, True),
        ({"prompt": "Hi", "response": "Hey", "chosen": "Hello"}, True, False),
    ],
)
def test_an_unread_passage_or_answer_is_named_where_it_is_missed(tmp_path, row, whole, is_named):
    (tmp_path / "p.jsonl").write_text(json.dumps(row))
    left_out = scan_prompts(tmp_path / "p.jsonl", whole).left_out
    assert [f"'{list(row)[-1]}'" in each.reason for each in left_out] == [True] * is_named


def test_a_fence_within_a_cell_is_text(tmp_path):
    (tmp_path / "p.csv").write_text('prompt\n"Fix:\n```\nx\n```"\nb\n')
    assert read_prompts(tmp_path / "p.csv") == [
        [turn("user", "Fix:\n```\nx\n```")],
        [turn("user", "b")],
    ]


def _with_one_value_changed(draw, value):
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 4)) == 0:
        return draw(st.sampled_from([None, 7, True, "", "x", "\ud800", [], [[]], {}, call(1)]))
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    changed = value.copy()
    changed[key] = _with_one_value_changed(draw, value[key])
    return changed


@settings(max_examples=150, deadline=None, database=None, derandomize=True)
@given(st.sampled_from(list((WITH_IDS | WITHOUT_IDS).values())), st.data())
def test_a_damaged_row_gives_a_request_or_a_reason(row, data):
    try:
        chat = to_conversation(_with_one_value_changed(data.draw, row), True, [])
    except UnusableRow as reason:
        assert str(reason).isprintable()
    else:
        assert json.dumps(as_request(chat), ensure_ascii=False).encode()
