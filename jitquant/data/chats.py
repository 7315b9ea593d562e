"""Reads a conversation from a JSON list: messages with roles, or turns that are plain strings."""

from typing import Any

# The keys that chat APIs, ShareGPT and dialogue corpora use.
_ROLE_KEYS = ("role", "from", "speaker", "author")
_CONTENT_KEYS = ("content", "value", "text", "utterance", "parts")
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_ALTERNATING_ROLES = ("user", "assistant")


class Chat(str):
    """The ``messages`` for a chat template. As a string, it is their text, for a model with no template."""

    messages: list[dict[str, str]]
    has_roles: bool

    def __new__(cls, messages: list[dict[str, str]], has_roles: bool) -> "Chat":
        chat = super().__new__(cls, "\n".join(filter(None, (message["content"] for message in messages))))
        chat.messages, chat.has_roles = messages, has_roles
        return chat

    def __reduce__(self) -> tuple[Any, ...]:
        return Chat, (self.messages, self.has_roles)


def from_messages(items: list[Any]) -> Chat | None:
    """The conversation, if each item is a message with a role."""
    if not all(isinstance(item, dict) and _first(item, _ROLE_KEYS) is not None for item in items):
        return None
    messages: list[dict[str, str]] = []
    for item in items:
        # Speakers with names of their own take turns.
        follows_user = bool(messages) and messages[-1]["role"] == "user"
        role = _ROLES.get(str(_first(item, _ROLE_KEYS)).lower(), _ALTERNATING_ROLES[follows_user])
        messages.append({"role": role, "content": _text_of(_first(item, _CONTENT_KEYS))})
    return Chat(messages, has_roles=True) or None


def from_turns(turns: list[str]) -> Chat:
    messages = [{"role": _ALTERNATING_ROLES[index % 2], "content": turn} for index, turn in enumerate(turns)]
    return Chat(messages, has_roles=False)


def encodable(text: str) -> str:
    """Replace lone surrogates, such as half of a truncated emoji, which tokenizers refuse."""
    return text.encode(errors="replace").decode()


def _first(item: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((item[key] for key in keys if item.get(key) is not None), None)


def _text_of(content: Any) -> str:
    """A message's content may be a list of parts, of which only some are text."""
    if isinstance(content, dict):
        return _text_of(_first(content, _CONTENT_KEYS))
    if isinstance(content, list):
        return "\n".join(filter(None, map(_text_of, content)))
    return encodable(content) if isinstance(content, str) else ""
