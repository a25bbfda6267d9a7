"""What the user asked of `learn`. cli/learn.py explains each field."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    out: Path
    seconds: float  # of one round
    device: str
    disk_bytes: int
