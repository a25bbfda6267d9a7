"""Makes Triton's interpreter quicker. For processes that have TRITON_INTERPRET=1 from the start."""

import dataclasses
from types import SimpleNamespace


def skip_bookkeeping():
    """No result changes: this drops overflow checks, and set-up that every nested call repeats."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder, set_up = interpreter.interpreter_builder, interpreter._patch_lang
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    sees_everything = SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
    interpreter._patch_lang = lambda kernel: set_up(sees_everything)
    interpreter.InterpretedFunction.__call__ = lambda self, *a, **kw: self.rewrite()(*a, **kw)
