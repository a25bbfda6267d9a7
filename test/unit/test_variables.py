"""Every on/off variable takes the same words."""

import pytest

from sgl_eagle3.errors import UserError
from sgl_eagle3_srt.base.flags import choice


@pytest.mark.parametrize(
    ("value", "expected"), [("0", "off"), ("False", "off"), ("1", "on"), ("on", "on"), ("", "auto")]
)
def test_a_switch_takes_the_usual_words(monkeypatch, value, expected):
    monkeypatch.setenv("SGL_EAGLE3_LOOKUP", value)
    assert choice(object(), "lookup") == expected


@pytest.mark.parametrize(("name", "value"), [("lookup", "of"), ("on_fault", "0")])
def test_another_word_is_refused(monkeypatch, name, value):
    monkeypatch.setenv(f"SGL_EAGLE3_{name.upper()}", value)
    with pytest.raises(UserError, match=f"SGL_EAGLE3_{name.upper()} is {value}"):
        choice(object(), name)
