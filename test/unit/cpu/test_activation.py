import sys

import pytest
import torch

from sgl_eagle3_srt.cpu.activation import NAME, activate


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch):
    for variable in ("SGLANG_PLATFORM", "SGLANG_USE_CPU_ENGINE", "SGL_EAGLE3_CPU"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)


def test_it_activates_on_a_bare_machine_even_with_the_rest_turned_off(monkeypatch):
    monkeypatch.setenv("SGL_EAGLE3", "0")
    assert activate().endswith("PortableCpuPlatform")


@pytest.mark.parametrize("setting", [("SGL_EAGLE3_CPU", "0"), ("SGLANG_USE_CPU_ENGINE", "1")])
def test_it_yields_to_its_switch_and_to_the_cpu_engine(monkeypatch, setting):
    monkeypatch.setenv(*setting)
    assert activate() is None


def test_it_yields_to_a_gpu_unless_it_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert activate() is None
    monkeypatch.setenv("SGLANG_PLATFORM", NAME)
    assert activate().endswith("PortableCpuPlatform")


@pytest.mark.parametrize(("body", "yields"), [("'a.B'", True), ("None", False), ("1 / 0", False)])
def test_it_yields_to_another_platform_that_activates(monkeypatch, tmp_path, body, yields):
    metadata = tmp_path / "other-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: other\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[sglang.srt.platforms]\nother = other_one:go\n")
    (tmp_path / "other_one.py").write_text(f"def go():\n    return {body}\n")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert (activate() is None) == yields
    finally:
        sys.modules.pop("other_one", None)
