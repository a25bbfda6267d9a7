"""Prompt files, read the same way by every command."""

from sgl_eagle3.prompts.formats import BadRow
from sgl_eagle3.prompts.messages import Conversation, Message, as_request
from sgl_eagle3.prompts.reader import PromptFile, builtin_prompts, read_prompts, scan_prompts

__all__ = [
    "BadRow",
    "Conversation",
    "Message",
    "PromptFile",
    "as_request",
    "builtin_prompts",
    "read_prompts",
    "scan_prompts",
]
