"""The one definition of a secret: a value that its name, or its place in a URL, gives away. It only decides.

A command loses little if too much of it is hidden, so there the name is enough. A line may be the user's data, so there
the value must also be one that no line holds by chance. The patterns are compiled on first use, since every worker
loads this file and many never need it.
"""

import enum
import functools
import re
import shlex
from collections.abc import Callable, Iterable

from worker._common.settings import DECLARED

HIDDEN = "[hidden]"
SHORTEST = 8


class Named(enum.IntEnum):
    """How surely a name is a secret's."""

    NO = 0
    PERHAPS = 1  # --token-file, SECRET_KEY_BASE, --input-keys
    LIKELY = 2  # --key, --pin
    PROBABLY = 3  # GITHUB_TOKEN, but also --trigger-token
    SURELY = 4  # --password, HF_TOKEN, --api-key


Judge = Callable[[Named, str], bool]
"""Says whether to hide a value that has such a name."""

# ---- Names ----

_NAME_PARTS = r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])"
_SURE_ENDINGS = ("password", "passwd", "passphrase", "secret", "token", "apikey", "accesskey", "secretkey")
_SURE_NOUNS = {"authorization", "jwt", "sshpass", "notify", "webhook"}  # After the script, --notify is the script's.
_LIKELY_NOUNS = {"key", "pass", "pwd", "pw", "pin", "auth", "credential", "credentials", "creds", "cookie", "pat"}
_VAGUE_NOUNS = {"keys", "tokens", "secrets", "passwords", "login", "bearer", "sig", "signature"}
_NOUNS = "|".join(sorted({*_SURE_ENDINGS, *_SURE_NOUNS, *_LIKELY_NOUNS, *_VAGUE_NOUNS}))
# Before any noun, these leave no doubt: --api-keys, --db-pass.
_GUARDED = {"api", "access", "secret", "private", "auth", "account", "license", "encryption", "signing", "db", "hf"}
# After a noun, these only tell one secret from another: --hf-token-write.
_VARIANTS = {"read", "write", "ro", "rw", "prod", "dev", "test", "admin", "old", "new", "value"}
# Before a noun, these make it a word of a model, a table or a switch: --pad-token, --sort-key, --no-auth.
_HARMLESS = {
    *("pad", "eos", "bos", "unk", "mask", "sep", "cls", "stop", "start", "end", "special", "image", "max", "per"),
    *("sort", "text", "label", "input", "output", "cache", "metric", "primary", "public", "forward", "backward", "no"),
    *("page", "continuation"),
}
_OURS = {setting.var.name for setting in DECLARED.values() if setting.secret}


@functools.lru_cache(maxsize=1024)
def named(name: str) -> Named:
    """The last word counts most, so `--tokenizer` and `--max-tokens` name no secret, and `--token-file` hardly does."""
    if name in _OURS:
        return Named.SURELY
    words = [word.lower() for word in re.findall(_NAME_PARTS, name)] if name != "PWD" else []
    while words and (words[-1] in _VARIANTS or (words[-1] == "url" and _SURE_NOUNS.intersection(words[-2:]))):
        words.pop()
    *earlier, last = [Named.NO, *map(_noun, ["", *words], words)]
    return max(last, Named.PERHAPS if any(earlier) else Named.NO)


def _noun(before: str, word: str) -> Named:
    if before in _HARMLESS and word not in ("password", "secret"):
        return Named.NO
    if word == "token" and before and before not in _GUARDED:
        return Named.PROBABLY
    if word in _SURE_NOUNS or word.endswith(_SURE_ENDINGS):
        return Named.SURELY
    if word in _LIKELY_NOUNS or word in _VAGUE_NOUNS:
        return Named.SURELY if before in _GUARDED else Named.LIKELY if word in _LIKELY_NOUNS else Named.PERHAPS
    is_in_disguise = word.endswith(("key", "pass")) or (before, word) == ("use", "wandb")  # OpenRLHF's takes the key.
    return Named.PERHAPS if is_in_disguise else Named.NO


# ---- Values ----

_ORDINARY = (
    r"[A-Z]?[a-z]{1,15}|[A-Z]{1,15}"  # A word.
    r"|[-+\d.,:/_ eE]+"  # A number, a date or an address.
    r"|<.*>|\[.*\]|\$?\{[^\"']*\}|\$[A-Z_]+|\$\(.*"  # A model's token, or what stands for a value.
    r"|(?:~|\.\.?|/[A-Z]?[a-z][a-z\d_.-]+)/.*|/[a-z_-]+"  # A path.
    r"|[\w./-]+\.(?:py|sh|txt|jsonl?|ya?ml|toml|cfg|env|pem|key|crt|pt|bin|ckpt|safetensors|parquet|csv|tar|gz)"
)
_PHRASE = r"[A-Za-z]{1,12}(?:[_ ][A-Za-z]{1,12})+"
_PIECES = rf"{_NAME_PARTS}|\d+"
_JUDGED_CHARS = 256


def is_telling(name: Named, value: str) -> bool:
    """Whether a line that holds this value can be taken to hold the secret."""
    if not name or len(value) < SHORTEST or re.fullmatch(_ORDINARY, value[:_JUDGED_CHARS]):
        return False
    if name is Named.SURELY or (name is Named.PROBABLY and not re.fullmatch(_PHRASE, value)):
        return True
    return _looks_random(value[:_JUDGED_CHARS])


def _looks_random(value: str) -> bool:
    """Names that people choose are made of words. The credentials of a URL are found by their place."""
    if "://" in value:
        return False
    runs = re.findall(r"[A-Za-z\d]{12,}", value)
    is_jumbled = any(len(run) < 3 * len(re.findall(_PIECES, run)) for run in runs)
    is_unbroken = any(len(run) >= 20 and (run.islower() or run.isupper()) for run in runs)
    return is_jumbled or is_unbroken or bool(re.search(r"[\da-f]{16}|[\da-f]{8}(-[\da-f]{4}){3}", value))


# ---- URLs ----

# No part may hold what begins a match, and so the time is linear. The last @ counts, since passwords may hold one.
_USER = (
    r"""://(?:(?P<user>[^\s/:@"'<>\\]{0,256}):(?!\d+[,;|?'\\)])(?P<password>[^\s/"<>]{1,2048})"""  # It is no port.
    r"""|(?P<alone>[^\s/:@"'<>\\,;|?]{1,2048}))@"""
)
_ENDS_IN_NOUN = "|".join(f"(?<={noun}=)" for noun in _NOUNS.split("|"))
_PARAMETER = rf"""[?&;](?P<name>[\w.-]{{1,40}})=(?=[^&;?]{{4}})(?i:{_ENDS_IN_NOUN})(?P<value>[^\s&;#"'<>\\)[\]}},]+)"""
_QUERY = r"\?[\w.-]{1,64}="
# Whoever knows a webhook's path can post there.
_WEBHOOK = r"""://(?:hooks\.[\w.-]{1,200}|[\w.-]{1,200}/api/webhooks)/(?P<value>[^\s"'<>\\]+)"""


def hide_in_urls(text: str, judge: Judge = is_telling) -> str:
    """It sees every line, so it first looks for single characters, which are found many times as fast as a pattern."""
    if "@" in text:
        text = re.sub(_USER, functools.partial(_hide_user, judge), text)
    if "?" in text and re.search(_QUERY, text):
        text = re.sub(_PARAMETER, lambda match: _hide_last(judge, _parameter(match["name"]), match), text)
    return text


def _hide_user(judge: Judge, match: re.Match[str]) -> str:
    user, password = match["alone"] or match["user"], match["password"]
    is_tokens_place = password is None and match.string.endswith(("http", "https"), 0, match.start())  # Not `git@`.
    user = HIDDEN if judge(Named.LIKELY if is_tokens_place else Named.PERHAPS, user) else user
    return f"://{user}@" if password is None else f"://{user}:{HIDDEN if judge(Named.SURELY, password) else password}@"


def _hide_last(judge: Judge, name: Named, match: re.Match[str]) -> str:
    value = match["value"]
    return match[0][: -len(value)] + HIDDEN if judge(name, value) else match[0]


def _parameter(name: str) -> Named:
    return Named.SURELY if name.lower().endswith(("sig", "signature")) else named(name)


# ---- Commands and environments ----

_SHELL_WORD = r"""(?s)(?:[^\s;'"\\]|\\.|'[^']*'|"(?:\\.|[^"\\])*")+|;|\S+"""
_FLAG = r"--?[A-Za-z][\w.-]*"
_SETTING = r"[A-Za-z][\w.-]{0,200}"
_ASSIGNED_NAME = r"[+~]*([\w.-]{1,200})="
_PAIRED_NAME = r"""(?<![\w./?-])([\w.-]{1,200})(?:\\?["'])?(?:\s?:\s*|=|\s=\s(?=["']))"""
_PAIRED_VALUE = (
    r"""\\"([^"]*)\\"|"((?:\\.|[^"\\])*)"|'([^']*)'|(\[[^]]*\])"""
    r"""|(?i:(?:bearer|basic|token) +)?([^\s,;&"'{}]+)"""
)
_PARTS = r"""[^\s,;"'\[\]\\]+"""


def hide(command: str) -> tuple[str, list[str]]:
    """The command without its secrets, and those of them that lines must not show. The rest keeps its quotes."""
    finder = _Finder()
    return finder.script(command), finder.found


def hide_words(command: Iterable[str]) -> list[str]:
    return _Finder().words(command)


def of_command(command: Iterable[str]) -> list[str]:
    """The values that lines must not show."""
    finder = _Finder()
    finder.words(command)
    return finder.found


@functools.lru_cache(maxsize=4096)  # A launcher's children have nearly all of their variables in common.
def of_variable(name: str, value: str) -> tuple[str, ...]:
    """The same. A variable of any name may hold a URL, a command or some JSON."""
    finder = _Finder()
    finder.judge(named(name), value.strip())
    if "://" in value or re.search(_NOUNS, value.lower()):
        finder.word(value)
    return tuple(finder.found)


def of_tokens(tokens: Iterable[str]) -> list[str]:
    """The same, of values that are known to be secrets."""
    return [token for token in tokens if is_telling(Named.SURELY, token)]


class _Finder:
    """Its methods return what they are given, without the secrets."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def judge(self, name: Named, value: str) -> bool:
        """A value may be a list, a header or a key of many lines, whose parts are also printed alone."""
        if is_whole := is_telling(name, value):
            self.found.append(value)
        parts = re.findall(_PARTS, value) if name else []
        is_list = name >= Named.PROBABLY and not re.search(r"""[\s"']""", value)
        found = [part for part in parts if is_telling(name if is_list or "://" in part else Named.PERHAPS, part)]
        self.found += found
        return bool(value) and (name >= Named.LIKELY or is_whole or bool(found))

    def script(self, text: str) -> str:
        words = [_unquoted(word) for word in re.findall(_SHELL_WORD, text)]
        changes = zip(words, self.words(words), strict=True)

        def rewritten(match: re.Match[str]) -> str:
            word, hidden = next(changes)
            return match[0] if hidden == word else shlex.quote(hidden) if re.search(r"""[\s"']""", hidden) else hidden

        return re.sub(_SHELL_WORD, rewritten, text)

    def words(self, words: Iterable[str]) -> list[str]:
        hidden: list[str] = []
        option, name = "", Named.NO
        for word in words:
            is_value = not word.startswith("--" if hidden[-1:] == [option] else ("-", "|", "&", ";", ">"))
            if is_value and name and self.judge(name, word):
                self.word(word)  # For the secrets within it.
                hidden.append(HIDDEN)
                name = name if option.endswith("s") else Named.NO  # --api-keys one two
                continue
            is_script = bool(re.fullmatch(r"-[a-z]?c", option))
            hidden.append(self.word(word, is_script))
            option, name = word, _name_before_value(word)
        return hidden

    def word(self, word: str, is_script: bool = False) -> str:
        """For `--flag=value`, `--env=KEY=value`, a URL, JSON, a header, or a whole script that is given to a shell."""
        has_spaces = bool(re.search(r"\s", word))
        if not (is_script and has_spaces):
            place = 0
            while assigned := re.compile(_ASSIGNED_NAME).match(word, place):
                place = assigned.end()
                if self.judge(named(assigned[1]), word[place:]):
                    self._within(word, has_spaces)
                    return word[:place] + HIDDEN
        return self._within(word, has_spaces)

    def _within(self, word: str, has_spaces: bool) -> str:
        if "hooks" in word:
            word = re.sub(_WEBHOOK, functools.partial(_hide_last, self.judge, Named.SURELY), word)
        if word.startswith('["'):  # A command as JSON, as SageMaker passes it.
            listed = re.findall(r'"([^"]*)"', word)
            for given, hidden in zip(listed, self.words(listed), strict=True):
                word = word.replace(f'"{given}"', f'"{hidden}"')
        word = self._pairs(hide_in_urls(word, self.judge))
        is_divisible = has_spaces and [_unquoted(one) for one in re.findall(_SHELL_WORD, word)] != [word]
        return self.script(word) if is_divisible else word

    def _pairs(self, text: str) -> str:
        kept, place = [], 0
        for pair in re.finditer(_PAIRED_NAME, text):
            name = named(pair[1]) if pair.start() >= place else Named.NO
            if name and (value := re.compile(_PAIRED_VALUE).match(text, pair.end())):
                start, end = value.span(value.lastindex or 0)
                if self.judge(name, text[start:end]):
                    kept += [text[place:start], HIDDEN]
                    place = end
        return "".join([*kept, text[place:]])


def _name_before_value(word: str) -> Named:
    """`WANDB.API_KEY x` sets a value, but `-e HF_TOKEN image` and `server.key train.py` set none."""
    if re.fullmatch(_FLAG, flag := word.rpartition("=")[2]):  # It may begin a value, as in `--args=--token x`.
        return named(flag)
    name = named(word) if re.fullmatch(_SETTING, word) else Named.NO
    return name if name >= Named.PROBABLY and "." in word else min(name, Named.PERHAPS)


def _unquoted(word: str) -> str:
    try:
        return "".join(shlex.split(word)) if any(mark in word for mark in "'\"\\") else word
    except ValueError:  # A redaction or a script's own language can leave a quote open.
        return word.strip("'\"")
