"""Finds the secrets in a command line by the names of their flags and variables, and hides them."""

import re
import shlex

HIDDEN = "[hidden]"

_SHELL_WORD = re.compile(r"""(?:[^\s'"\\]|\\.|'[^']*'|"(?:\\.|[^"\\])*")+|\S+""", re.DOTALL)
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_ASSIGNED_NAME = re.compile(r"([\w.-]{1,200})=")
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)([^\s/]+)(?=@)")
# Whoever knows a webhook's path can post there.
_WEBHOOK_PATH = re.compile(r"(://(?:hooks\.[\w.-]{1,200}|[\w.-]{1,200}/api/webhooks)/)(\S+)")
_NAME_PARTS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_ENDINGS = ("password", "passwd", "passphrase", "secret", "token", "apikey", "accesskey", "secretkey")
_SECRET_NOUNS = {"key", "pass", "pwd", "auth", "credential", "credentials"}
_RECEIVERS = {"notify", "webhook"}  # Our own --notify is the script's if it is typed after the script.
# Before such a noun, these make it a word of a model, a table or a switch: --pad-token, --sort-key, --no-auth.
_HARMLESS = {
    *("pad", "eos", "bos", "unk", "mask", "sep", "cls", "stop", "start", "end", "special", "image", "max", "per"),
    *("sort", "text", "label", "input", "output", "cache", "metric", "primary", "public", "forward", "backward", "no"),
}


def hide(command: str) -> tuple[str, list[str]]:
    """The command without its secrets, and those secrets. The rest keeps its quotes and spaces."""
    found: list[str] = []
    follows_flag = False

    def hide_word(match: re.Match[str]) -> str:
        nonlocal follows_flag
        word = _unquoted(match[0])
        is_value, follows_flag = follows_flag and not word.startswith("--"), False
        if is_value:
            found.append(word)
            return HIDDEN
        if _FLAG.fullmatch(word):
            follows_flag = _is_secret(word)
            return match[0]
        hidden = _hide_within(word, found)
        return match[0] if hidden == word else shlex.quote(hidden) if " " in hidden else hidden

    return _SHELL_WORD.sub(hide_word, command), found


def _hide_within(word: str, found: list[str]) -> str:
    """For `--flag=value`, `KEY=value`, `--env=KEY=value`, a URL, or a whole script that is given to a shell."""
    first, *rest = word.split(maxsplit=1) or [""]
    secret = next((one for one in _ASSIGNED_NAME.finditer(first) if _is_secret(one[1])), None)
    if secret and word.startswith(first) and (value := word[secret.end() :]):
        found.append(value)
        return word[: secret.end()] + HIDDEN
    if rest or first != word:
        hidden, inner = hide(word)
        found += inner
        return hidden
    for pattern in (_URL_PASSWORD, _WEBHOOK_PATH):
        found += [match[2] for match in pattern.finditer(word)]
        word = pattern.sub(rf"\1{HIDDEN}", word)
    return word


def _is_secret(name: str) -> bool:
    """The last part decides, so `--tokenizer`, `--max-tokens` and `--token-file` name no secret."""
    *_, before, last = ["", "", *(part.lower() for part in _NAME_PARTS.findall(name))]
    if (before if last == "url" else last) in _RECEIVERS:
        return before not in _HARMLESS
    is_secrets_name = last in _SECRET_NOUNS or last.endswith(_SECRET_ENDINGS)
    return is_secrets_name and name != "PWD" and (before not in _HARMLESS or last in ("password", "secret"))


def _unquoted(word: str) -> str:
    try:
        return "".join(shlex.split(word)) if any(mark in word for mark in "'\"\\") else word
    except ValueError:  # A redaction or a script's own language can leave a quote open.
        return word.strip("'\"")
