"""Prompt files, read the same way by every command."""

from sgl_eagle3.prompts.conversations import Conversation, Message
from sgl_eagle3.prompts.reader import PromptFile, builtin_prompts, read_prompts, scan_prompts
from sgl_eagle3.prompts.rows import BadRow

__all__ = [
    "BadRow",
    "Conversation",
    "Message",
    "PromptFile",
    "builtin_prompts",
    "read_prompts",
    "scan_prompts",
]
