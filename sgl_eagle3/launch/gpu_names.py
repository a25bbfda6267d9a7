"""From the names that people give their GPUs to the terms of `Launch.gpus`."""

import re

from sgl_eagle3.errors import sanitized
from sgl_eagle3.launch.flags import nearest

_MODELS = {
    "7.0": "V100",
    "7.5": "T4 2080",
    "8.0": "A100 A800 A30",
    "8.6": "A10 A10G A16 A40 A4000 A4500 A5000 A6000 3060 3070 3080 3090",
    "8.9": "L4 L20 L40 L40S 4060 4070 4080 4090 4090D 4000Ada 5000Ada 5880Ada 6000Ada",
    "9.0": "H100 H200 H800 H20 GH200",
    "10.0": "B100 B200 GB200",
    "10.3": "B300 GB300",
    "12.0": "5060 5070 5080 5090 5090D PRO4000 PRO4500 PRO5000 PRO6000",
    "12.1": "GB10 Spark",
    "gfx90a": "MI210 MI250 MI250X",
    "gfx942": "MI300 MI300A MI300X MI308X MI325 MI325X",
    "gfx950": "MI350 MI350X MI355 MI355X",
}
_BY_NAME = {name: gpu for gpu, names in _MODELS.items() for name in names.split()}
_COUNT = re.compile(r"^\d+\s*[x×*]\s*|\s*[x×*:]\s*\d{1,2}$")
_DECORATION = re.compile(
    r"nvidia|amd|tesla|geforce|instinct|[hd]gx|rtx|(?<=\d)(ti|sxm\d?|nvl|pcie)"
)


def architecture_of(name: str) -> str:
    """Takes `9.0`, `sm90`, `gfx942`, `8xH100`, or a name as nvidia-smi prints it."""
    text = name.strip().lower()
    for candidate in (text, _COUNT.sub("", text)):
        if re.fullmatch(r"[1-9]\d?\.\d|rocm|gfx[0-9a-f]+", candidate):
            return candidate
        if match := re.fullmatch(r"sm_?([1-9]\d?)(\d)[af]?", candidate):
            return f"{match[1]}.{match[2]}"
    words = re.findall(r"[a-z0-9]+", _DECORATION.sub(" ", _COUNT.sub("", text)))
    models = {model.lower(): gpu for model, gpu in _BY_NAME.items()}
    for model in ("".join(words[:2]), "".join(words[:1])):  # the rest is memory and form factor
        if model in models:
            return models[model]
    meant = nearest("".join(words[:1]), _BY_NAME, cutoff=0.7)
    hint = f"; did you mean {meant}?" if meant else "."
    raise ValueError(
        f"'{sanitized(name)}' is no GPU that the check knows{hint} "
        "Give a name such as H100 or MI300X, "
        "a compute capability such as 9.0, or a ROCm name such as gfx942"
    )
