import json
import logging
import subprocess
import sys

import pytest

from sgl_eagle3.errors import UserError
from sgl_eagle3.prompts import builtin_prompts, formats, read_prompts, scan_prompts


def user(text):
    return {"role": "user", "content": text}


SYSTEM = {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "Hello."}


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def texts(conversations):
    return [conversation[-1]["content"] for conversation in conversations]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [SYSTEM, user("Hi"), ANSWER, user("More")]}, [SYSTEM, user("Hi")]),
        ({"messages": [user([{"type": "text", "text": "Hi"}])]}, [user("Hi")]),
        (
            {
                "conversations": [
                    {"from": "gpt", "value": "Hello."},
                    {"from": "human", "value": "Hi"},
                ]
            },
            [ANSWER, user("Hi")],
        ),
        ({"instruction": "Add", "input": "1, 2"}, [user("Add\n\n1, 2")]),
        ({"instruction": "Sum up", "context": "A tale"}, [user("Sum up\n\nA tale")]),
        ({"instruction": "Sing", "input": "", "context": None}, [user("Sing")]),
        ({"question": "Why?", "system_prompt": "Be brief."}, [SYSTEM, user("Why?")]),
        ({"prompt": "\ndef f():\n    "}, [user("\ndef f():\n    ")]),
        ({"prompt": [SYSTEM, user("Hi")]}, [SYSTEM, user("Hi")]),
        ({"turns": ["First", "Second"]}, [user("First")]),
        ([SYSTEM, user("Hi")], [SYSTEM, user("Hi")]),
        ("Hi", [user("Hi")]),
    ],
)
def test_row_shapes(write, row, expected):
    assert read_prompts(write("p.jsonl", json.dumps(row))) == [expected]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.jsonl", '{"prompt": "é, b"}\r\n\r\n{"prompt": "c"}\r\n{"prompt": "c"}'),
        ("p.json", '{"prompt": "é, b"}\n{"prompt": "c"}\n{"prompt": "c"}\n'),
        ("p.jsonl", json.dumps([{"prompt": "é, b"}, {"prompt": "c"}, {"prompt": "c"}], indent=2)),
        ("p.json", '{"version": 1, "data": ["é, b", "c", "c"]}'),
        ("stdin", '["é, b", "c", "c"]'),
        ("p.csv", '\ufeffprompt\r\n"é, b"\r\nc\r\nc\r\n'),
        ("p.csv", "My prompts\n\nid; Question \n1;é, b\n;\n2;c\n3;c\n"),
        ("p.csv", 'id, prompt\n1, "é, b"\n2, c\n3, c\n'),
        ("p.tsv", "prompt\né, b\nc\nc\n".encode("utf-16")),
        ("p.csv", 'turns\n"[""é, b"", ""x""]"\n"[""c""]"\n"[""c""]"\n'),
        ("p.txt", "é, b\r\n\r\nc\rc"),
    ],
)
def test_file_formats_keep_order_and_duplicates(write, name, content):
    found = scan_prompts(write(name, content))
    assert (texts(found.conversations), found.bad_rows) == (["é, b", "c", "c"], [])


def test_text_is_not_altered(write):
    assert texts(read_prompts(write("p.txt", "[x] a\u2028b \n"))) == ["[x] a\u2028b "]
    assert texts(read_prompts(write("p.csv", 'prompt\n" a\r\nb"\n'))) == [" a\r\nb"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "p.jsonl",
            '{"prompt": "ok"}\n\n{"prompt": \n{"title": "x"}\n{"prompt": 7}\n{"prompt": "\\ud800"}',
            {3: "not valid JSON", 4: "no text under", 5: "found 7", 6: "surrogate"},
        ),
        (
            "p.json",
            json.dumps([{"prompt": "ok"}, {"messages": [ANSWER]}], indent=1),
            {5: "no message from the user"},
        ),
        (
            "p.csv",
            'prompt,id\nok,"1\n1"\na, b,2\nprompt,id\n,3\n',
            {4: "3 cells under a header of 2", 5: "repeats the header", 6: "no text under"},
        ),
    ],
)
def test_bad_rows_are_named_by_line(write, name, content, expected):
    found = scan_prompts(write(name, content))
    assert texts(found.conversations) == ["ok"]
    assert [row.line for row in found.bad_rows] == list(expected)
    assert all(expected[row.line] in row.reason for row in found.bad_rows)


def test_bad_rows_are_counted_in_one_warning(write, caplog):
    with caplog.at_level(logging.WARNING):
        read_prompts(write("p.jsonl", '"ok"\n' + "{}\n" * 12))
    [warning] = caplog.messages
    assert "skipped 12 of 13 rows\n  line 2: " in warning
    assert warning.endswith("and 2 more")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.jsonl", "", "no usable prompt"),
        ("p.jsonl", '[\n "a",\n "b"\n', "not valid JSON"),
        ("p.csv", "title\nx\n", "no prompt column"),
        ("p.csv", "prompt,Prompt\na,b\n", "more than one column"),
        ("p.csv", 'prompt\na\n"b\nc\n', "line 3: a quoted cell"),
        ("p.txt", "a\ncafé\n".encode("cp1252"), "line 2: byte 0xe9"),
        ("p.txt", "text\0", "NUL"),
        ("p.parquet", b"PAR1\x15", "Parquet"),
    ],
)
def test_unreadable_files_name_the_cause(write, name, content, cause):
    with pytest.raises(UserError, match=cause):
        read_prompts(write(name, content))


CHAT = [SYSTEM, user("Hi")]


@pytest.mark.parametrize("field", ["prompt", "question", "text", "input", "messages", "other"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(CHAT),
        "\n" + json.dumps(CHAT, indent=1),
        repr(CHAT),
        json.dumps(json.dumps(CHAT)),
        json.dumps(list(map(json.dumps, CHAT))),
    ],
)
def test_a_chat_stored_as_text_is_that_chat(write, field, text):
    assert read_prompts(write("p.jsonl", json.dumps({field: text}))) == [CHAT]


@pytest.mark.parametrize("field", ["prompt", "body"])
def test_a_request_and_its_reply_stored_as_text(write, field):
    reply = {"choices": [{"message": ANSWER}]}
    row = {field: json.dumps({"messages": CHAT}), "response": json.dumps(reply)}
    assert read_prompts(write("p.jsonl", json.dumps(row)), whole=True) == [[*CHAT, ANSWER]]


def test_a_stored_chat_that_is_cut_off_is_a_bad_row(write):
    found = scan_prompts(write("p.jsonl", json.dumps({"prompt": json.dumps(CHAT)[:-5]})))
    assert not found.conversations and "stored as text" in found.bad_rows[0].reason


@pytest.mark.parametrize(
    "text",
    [
        "[3, 1, 2]",
        '{"from": "Oslo", "text": "Hi"}',
        json.dumps(CHAT) + " What format is this?",
        "[2026-03-02 09:30:00] ERROR: why?",
    ],
)
def test_a_users_own_data_stays_text(write, text):
    rows = [{"prompt": text}, {"messages": [user(json.dumps(CHAT))]}]
    assert texts(read_prompts(write("p.json", json.dumps(rows)))) == [text, json.dumps(CHAT)]


@pytest.mark.parametrize(
    "line",
    [
        '[2026-03-02 09:30:00] {"event": "request.received.openai", "obj": {}}',
        "[2026-03-02 09:30:00 TP0] Receive: obj=GenerateReqInput(text='Hi')",
        "\x1b[1;36m(APIServer pid=1)\x1b[0m INFO 03-02 09:30:00 Received request",
        'INFO:     10.0.0.1:5 - "POST /generate HTTP/1.1" 200 OK',
        "engine-1  | 2026-03-02T09:30:00.1Z Prefill batch",
        "Mar  2 09:30:00 host python[1]: Decode batch",
        '10.0.0.1 - - [02/Mar/2026:09:30:00 +0000] "POST /generate"',
    ],
)
def test_a_log_is_refused(write, line):
    with pytest.raises(UserError, match="is a log"):
        read_prompts(write("nohup.out", f"Loading shards: 100%\n{line}\n"))
    assert len(read_prompts(write("p.txt", f"Why\nthis\nline\n{line}\n"))) == 4


def test_records_and_titles_among_json_lines_are_bad_rows(write):
    text = '# mine\n{"level": "info", "text": "Started"}\n{"level": "Level 5", "text": "Hi"}\n'
    found = scan_prompts(write("p.txt", text))
    assert (texts(found.conversations), [row.line for row in found.bad_rows]) == (["Hi"], [1, 2])


def test_a_constraint_on_the_answer_is_not_dropped_in_silence(write, caplog):
    row = {"body": {"messages": CHAT, "response_format": {"type": "json_object"}}}
    assert read_prompts(write("p.jsonl", json.dumps(row))) == [CHAT]
    assert "'response_format', so new answers are not held to it" in caplog.text


def test_missing_file(tmp_path):
    with pytest.raises(UserError, match="No such file"):
        read_prompts(tmp_path / "absent.jsonl")


def test_size_limit(write, monkeypatch):
    monkeypatch.setattr(formats, "MAX_BYTES", 4)
    assert texts(read_prompts(write("p.txt", "abcd"))) == ["abcd"]
    with pytest.raises(UserError, match="the limit for one prompt file"):
        read_prompts(write("p.txt", "abcde"))


def test_builtin_prompts():
    assert len(set(texts(builtin_prompts()))) == 24


@pytest.mark.parametrize("piped", [False, True])
def test_a_small_file_needs_little_address_space(tmp_path, piped):
    script = (
        "import resource, sys; from sgl_eagle3.prompts import read_prompts;"
        "resource.setrlimit(resource.RLIMIT_AS, (256 << 20, 256 << 20));"
        "print(len(read_prompts(sys.argv[1])))"
    )
    text = "one\ntwo\nthree\n"
    (tmp_path / "prompts.txt").write_text(text)
    command = [sys.executable, "-c", script, "/dev/stdin" if piped else tmp_path / "prompts.txt"]
    assert subprocess.check_output(command, input=text, text=True) == "3\n"
