"""How a request's tokens are chosen."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Sampling:
    """Fields carry the names and the meanings of SGLang's sampling parameters."""

    temperature: float = 0
    top_p: float = 1
    top_k: int = -1  # no limit
    ignore_eos: bool = False

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0

    def params(self, max_new_tokens: int) -> dict[str, Any]:
        return asdict(self) | {"max_new_tokens": max_new_tokens}

    def __str__(self) -> str:
        if self.is_greedy:
            return "Greedy"
        top_p = f", top-p {self.top_p:g}" if self.top_p < 1 else ""
        top_k = f", top-k {self.top_k}" if self.top_k > 0 else ""
        return f"Temperature {self.temperature:g}{top_p}{top_k}"


GREEDY = Sampling()
