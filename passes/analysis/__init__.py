"""Questions that passes ask about a program. Nothing here edits one."""
