import pytest
import torch

from sgl_eagle3 import devices
from sgl_eagle3.errors import UserError
from sgl_eagle3.ranks import join_ranks
from sgl_eagle3_srt.cpu.activation import NAME, activate

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this GPU")


@pytest.fixture(autouse=True)
def root(monkeypatch, tmp_path):
    """The root of a machine that has no GPU yet."""
    for variable in ("CUDA_VISIBLE_DEVICES", "SGLANG_PLATFORM", "SGL_EAGLE3_CPU"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(devices, "_ROOT", tmp_path)
    (tmp_path / "dev").mkdir()
    return tmp_path


def plug_in(root, vendor, kind):
    card = root / "sys/bus/pci/devices/0000:01:00.0"
    card.mkdir(parents=True)
    (card / "vendor").write_text(f"{vendor}\n")
    (card / "class").write_text(f"{kind}\n")


def test_training_stops_on_a_gpu_that_torch_cannot_use(root):
    (root / "dev/nvidia0").touch()
    with pytest.raises(UserError, match="torch cannot use it"), join_ranks():
        pass


def test_the_cpu_platform_stands_down_there_and_says_why(root, caplog):
    (root / "dev/nvidia0").touch()
    assert activate() is None
    assert "torch cannot use it" in caplog.text


@pytest.mark.parametrize("setting", [("CUDA_VISIBLE_DEVICES", ""), ("SGLANG_PLATFORM", NAME)])
def test_the_cpu_can_be_asked_for(root, monkeypatch, caplog, setting):
    (root / "dev/nvidia0").touch()
    monkeypatch.setenv(*setting)
    assert activate() and not caplog.text


@pytest.mark.parametrize(
    ("vendor", "kind", "warns"),
    [("0x10de", "0x030200", True), ("0x10de", "0x020000", False), ("0x8086", "0x030000", False)],
)
def test_a_card_without_a_driver_gets_a_warning(root, caplog, vendor, kind, warns):
    plug_in(root, vendor, kind)
    (root / "dev/kfd").touch()  # without a torch for ROCm, this means nothing
    assert devices.default_device().type == "cpu"
    assert ("NVIDIA GPU" in caplog.text) == warns
