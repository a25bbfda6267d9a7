"""Prompt files, read the same way by every command."""

from sgl_eagle3.prompts.messages import Conversation, Message
from sgl_eagle3.prompts.reader import PromptFile, builtin_prompts, read_prompts, scan_prompts
from sgl_eagle3.prompts.request import as_request
from sgl_eagle3.prompts.rows import BadRow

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
