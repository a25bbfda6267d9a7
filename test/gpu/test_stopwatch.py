import torch

from sgl_eagle3.drafting.device import Stopwatch


def test_a_step_is_charged_only_its_own_work(device):
    matrix = torch.randn(*[4096 if device == "cuda" else 512] * 2, device=device)

    def timed(products):
        watch = Stopwatch(device)
        for _ in range(products):
            matrix @ matrix
        watch.stop()
        return watch

    # On a GPU the empty step is launched while the long one still runs.
    long, empty = timed(20), timed(0)
    torch.get_device_module(device).synchronize()
    assert 0 <= empty.seconds < long.seconds
