"""The names of SGLang's that the adapter's source relies on without importing them."""

import ast
import functools
from pathlib import Path

import sgl_eagle3_srt

ROOT = Path(sgl_eagle3_srt.__file__).parent
# What the decode loop reads from these has no fallback behind it.
_PER_STEP = ("request", "batch", "result", "batch_result")
_OUR_BASES = ("__init__", "verify_lens", "handle")  # what `super()` finds in ours or FastAPI's
_NOT_SGLANGS = ("torch", "draft", "head")


def _nodes(paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


@functools.cache
def _our_own_names():
    names = set()
    for node in _nodes(ROOT.rglob("*.py")):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.add(node.attr)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            names.add(node.name)
    return names


def relied_on(path, per_step=False):
    """Members of SGLang's modules, overridden methods, patched names and private attributes."""
    nodes, ours, found = _nodes([path]), _our_own_names(), set()
    modules = {
        alias.asname or alias.name
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("sglang")
        for alias in node.names
        if (alias.asname or "").startswith("stock")
    }
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name(owner), name) if owner in modules:
                found.add(name)
            case ast.Attribute(ast.Name(owner), name) if per_step and owner in _PER_STEP:
                found.add(name)
            case ast.Attribute(ast.Call(ast.Name("super")), name) if name not in _OUR_BASES:
                found.add(name)
            case ast.Call(ast.Name("patched"), [owner, ast.Constant(name), _]):
                if ast.unparse(owner) not in _NOT_SGLANGS:
                    found.add(name)
            case ast.Attribute(_, name) | ast.Call(ast.Name(), [_, ast.Constant(str(name)), *_]):
                if name.startswith("_") and not name.startswith("__") and name not in ours:
                    found.add(name)
    return found
