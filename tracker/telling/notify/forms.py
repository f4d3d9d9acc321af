"""The JSON that each kind of receiver takes. A chat service is known by its URL's path, which a relay keeps too."""

import re
from collections.abc import Callable
from typing import Any

from tracker.telling.notify.message import Message

Form = Callable[[Message], dict[str, Any]]

_MARKDOWN = re.compile(r"[\\*_~|`\[\]<]|^[#>-]")
_DISCORD = r"/api(?:/v(\d{1,3}))?/webhooks/\d+/[\w-]+"
_DISCORDS_FIRST_VERSION_IN_SECONDS = 8


def in_full(message: Message) -> dict[str, Any]:
    """For the user's own command or webhook."""
    return {**message.facts, **_slack(message), **_discord(message)}


def for_path(path: str) -> Form:
    return next((form for pattern, form in _CHATS.items() if re.search(f"{pattern}/?$", path)), in_full)


def retry_after_unit(path: str) -> float:
    """In seconds. The URL that Discord offers to copy names no version, and its old versions count milliseconds."""
    discord = re.search(_DISCORD, path)
    return 0.001 if discord and int(discord[1] or 0) < _DISCORDS_FIRST_VERSION_IN_SECONDS else 1


def _slack(message: Message) -> dict[str, Any]:
    text = message.fitted(lambda line: line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;"))
    return {"text": text, "mrkdwn": False}


def _discord(message: Message) -> dict[str, Any]:
    return {"content": message.fitted(lambda line: _MARKDOWN.sub(r"\\\g<0>", line)), "allowed_mentions": {"parse": []}}


def _google_chat(message: Message) -> dict[str, Any]:
    """It refuses any key that it does not know."""
    return {"text": message.plain}


def _teams(message: Message) -> dict[str, Any]:
    """A workflow accepts any JSON, and fails later unless it holds a card. A TextRun is not read as Markdown."""
    lines = message.plain.split("\n")
    body = [{"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": line}]} for line in lines]
    card = {"type": "AdaptiveCard", "version": "1.2", "body": body}
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}


_CHATS: dict[str, Form] = {
    rf"(/services/T\w+/B\w+/\w+|{_DISCORD}/slack)": _slack,
    r"^/hooks/([a-z0-9]{26}|\w{17,24}/\w{48})": _slack,  # Mattermost and Rocket.Chat.
    _DISCORD: _discord,
    r"/v1/spaces/[^/]+/messages": _google_chat,
    r"(/triggers/manual/paths/invoke|/webhookb2/.+)": _teams,
}
