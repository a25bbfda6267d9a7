"""Our reading of a launch's flags against the parser of the installed SGLang."""

import random
from dataclasses import fields

import pytest
import yaml

from sgl_eagle3.check import Launch
from sgl_eagle3.launch.flags import HEAD, TARGET, read_flags
from sgl_eagle3.launch.options import TABLES, FlagError, flags_of
from sgl_eagle3_srt.cpu.activation import NAME
from support.flag_tables import installed_version, real_parser, table_text

pytestmark = pytest.mark.both_versions

READ = {field.name for field in fields(Launch)} | {TARGET, HEAD}


class Refused(Exception):
    pass


@pytest.fixture(scope="module")
def parser():
    def refuse(message):
        raise Refused(message)

    parser = real_parser()
    parser.error = refuse
    return parser


def test_the_table_is_the_parsers(parser):
    stored = (TABLES / f"{installed_version()}.txt").read_text()
    assert stored.splitlines() == table_text(parser).splitlines(), (
        "run `python test/support/flag_tables.py` on each tested SGLang"
    )


def some_option(rng, parser):
    """Mostly right, often abbreviated, sometimes misspelt or with a word too many."""
    actions = [
        action
        for action in parser._actions
        if action.dest not in ("help", "config")
        and (action.dest in READ or action.choices or action.type in (None, str, int))
    ]
    action = rng.choice([each for each in actions if each.dest in READ or rng.random() < 0.05])
    name = rng.choice(action.option_strings)
    choices = flags_of(installed_version())[name].choices or ["3", "16"]
    choices = [each for each in choices if each != NAME]  # only the CPU platform registers it
    if action.dest == "context_length":
        choices = ["25.6k", "4Ki", "0.5M", "4096", "1.5Ki", "8K"]
    values = [rng.choice(choices)] * (action.nargs != 0)
    name = rng.choices([name, name[: -rng.randint(1, 3)], name[:6], name + "x"], [20, 8, 1, 1])[0]
    if rng.random() < 0.03:
        values.append(choices[0])
    return name, values


def ours(words):
    try:
        reading = read_flags(words, [installed_version()])
    except FlagError:
        return None
    return None if reading.findings else reading.values


def sglangs(merger, words):
    try:
        return vars(merger.parser.parse_args(merger.merge_config_with_args(words)))
    except (Refused, ValueError):
        return None


def what_is_read(values):
    """One version of SGLang keeps the choice "none" as it is, and the other stores None."""
    return {key: values[key] for key in READ if values.get(key) not in (None, "none")}


def test_generated_lines_and_files_are_read_as_sglang_reads_them(parser, tmp_path):
    from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger

    merger = ConfigArgumentMerger(parser)
    rng, file, accepted = random.Random(0), tmp_path / "launch.yaml", 0
    defaults = sglangs(merger, ["--model-path", "m"])
    for _ in range(400):
        words = ["--model", "m"]
        for name, values in (some_option(rng, parser) for _ in range(3)):
            joined = len(values) == 1 and rng.random() < 0.3
            words += [f"{name}={values[0]}"] if joined else [name, *values]
        name, values = some_option(rng, parser)
        if rng.random() < 0.5:
            file.write_text(yaml.safe_dump({name[2:]: values or rng.random() < 0.5}))
            words += ["--config", str(file)]
        expected, found = sglangs(merger, words), ours(words)
        assert (found is None) == (expected is None), (words, name, values)
        if expected:
            accepted += 1
            assert what_is_read(defaults | found) == what_is_read(expected), (words, name, values)
    assert 80 < accepted < 360
