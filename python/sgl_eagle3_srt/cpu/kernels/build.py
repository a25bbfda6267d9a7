"""Compiles the C kernels, and keeps the result in a cache."""

import contextlib
import ctypes
import glob
import hashlib
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "csrc"
_FLAGS = ["-O3", "-std=gnu11", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=fast", "-mfma"]


class CompilerError(Exception):
    pass


def load(flags: Sequence[str]) -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *flags]
    sources = sorted(SOURCES.glob("*.[ch]"))
    recipe = _digest(repr(command).encode() + b"".join(each.read_bytes() for each in sources))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "sgl-eagle3")
    if cached := _load_cached(cache, recipe):
        return cached
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, "kernels.so")
        _compile(command, sources, built)
        try:
            return ctypes.CDLL(str(_publish(built, cache / _name(recipe, built))))
        except OSError as error:
            logger.warning(
                "sgl-eagle3: the CPU kernels are compiled anew at each start, because their cache "
                "%s cannot be used: %s\n  remedy: set XDG_CACHE_HOME to a folder that you may "
                "write to and run programs from",
                cache,
                error,
            )
            return ctypes.CDLL(str(built))


def _load_cached(cache: Path, recipe: str) -> ctypes.CDLL | None:
    """Loading a truncated library is a bus error, so its bytes must match its name."""
    for path in glob.glob(f"{glob.escape(str(cache))}/kernels-{recipe}-*.so"):
        with contextlib.suppress(OSError):
            if Path(path).name == _name(recipe, Path(path)):
                return ctypes.CDLL(path)
    return None


def _compile(command: list[str], sources: list[Path], out: Path) -> None:
    units = [str(source) for source in sources if source.suffix == ".c"]
    command = [*command, *units, "-lm", "-o", str(out)]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=300)
    except (OSError, subprocess.SubprocessError) as error:
        raise CompilerError(getattr(error, "stderr", None) or error) from error


def _publish(built: Path, path: Path) -> Path:
    """Ranks may build at once, so each publishes a whole file or nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        os.replace(shutil.copy(built, scratch), path)
    return path


def _name(recipe: str, library: Path) -> str:
    return f"kernels-{recipe}-{_digest(library.read_bytes())}.so"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
