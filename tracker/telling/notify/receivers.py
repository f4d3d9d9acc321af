"""The three ways in which a message leaves: a webhook, Apprise, and the user's command.

A URL is a secret, and so may a command be. No error that is raised here quotes either, or what a receiver has answered.
"""

import base64
import email.utils
import http.client
import json
import re
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent import futures
from urllib.parse import unquote_to_bytes, urlsplit

from tracker.extras import extra
from tracker.telling.notify import forms
from tracker.telling.notify.message import Message
from tracker.telling.notify.shell import Shell
from tracker_proto import __version__
from worker._common.reports import describe_status
from worker._common.threads import Background

_ANSWER_SECONDS = 30.0  # A receiver that is only slow has acted on the message, and would act on each retry too.
_ATTEMPT_SECONDS = _ANSWER_SECONDS + 5
_LOOK_SECONDS = 0.1
_LONGEST_RETRY_AFTER = 60.0  # All later messages wait too, and a receiver may mean another unit.


class Undelivered(Exception):
    def __init__(self, why: str, *, may_pass: bool = False, retry_after: float = 0) -> None:
        super().__init__(why)
        self.may_pass = may_pass
        self.retry_after = retry_after


class Overtaken(Undelivered):
    """The message is still under way, but a newer one cannot wait for it."""

    def __init__(self, sent: futures.Future[None]) -> None:
        super().__init__("it is slow to answer", may_pass=True)
        self.sent = sent


class Receiver:
    name: str
    """Tells it from the others, and gives no secret away."""

    def send(self, message: Message) -> None:
        """Blocks. Raises Undelivered."""
        raise NotImplementedError

    def abandon(self) -> None:
        """Ends whatever a `send` on another thread has started."""


def send_in_time(receiver: Receiver, message: Message, is_overtaken: Callable[[], bool] = lambda: False) -> None:
    """A socket's timeout covers neither a name server nor an answer that trickles in. Raises Undelivered."""
    sent: futures.Future[None] = futures.Future()

    def send() -> None:
        receiver.send(message)
        sent.set_result(None)

    thread = Background("notify", send, sent.set_exception)
    if not thread.try_start():
        thread.run()
    deadline = time.monotonic() + _ATTEMPT_SECONDS
    while not futures.wait([sent], _LOOK_SECONDS).done:
        if time.monotonic() >= deadline:
            raise Undelivered(f"its answer does not end within {_ATTEMPT_SECONDS:g} s", may_pass=True)
        if is_overtaken():
            raise Overtaken(sent)
    sent.result()


def for_url(url: str, name: str) -> Receiver:
    """Raises ValueError."""
    if not (scheme := re.match(r"([a-z][a-z0-9+.-]*)://", url, re.IGNORECASE)):
        raise ValueError(f"{name} {'is no URL' if url else 'is empty'}; give one like https://hooks.slack.com/…")
    return Webhook(url, name) if scheme[1].lower() in ("http", "https") else Apprise(url, name)


class Webhook(Receiver):
    def __init__(self, url: str, name: str) -> None:
        self.name = name
        if not re.fullmatch("[!-~]+", url):
            raise ValueError(f"{name} holds a space or a character that is not ASCII; remove or percent-encode it")
        try:
            parts = urlsplit(url)
            is_sound = (parts.hostname or "").encode("idna") and parts.port != 0
        except ValueError:
            is_sound = False
        if not is_sound:
            raise ValueError(f"{name} needs a valid host, and any port must be from 1 to 65535")
        login, _, host = parts.netloc.rpartition("@")
        self._url = parts._replace(netloc=host).geturl()
        self._form, self._retry_after_unit = forms.for_path(parts.path), forms.retry_after_unit(parts.path)
        # Discord refuses urllib's own User-Agent.
        self._headers = {"Content-Type": "application/json", "User-Agent": f"cluster-tracker/{__version__}"}
        if login:
            self._headers["Authorization"] = f"Basic {base64.b64encode(unquote_to_bytes(login)).decode()}"

    def send(self, message: Message) -> None:
        request = urllib.request.Request(self._url, json.dumps(self._form(message)).encode(), self._headers)
        try:
            urllib.request.build_opener(_NoRedirects).open(request, timeout=_ANSWER_SECONDS).close()
        except urllib.error.HTTPError as answer:
            with answer:
                raise Undelivered(
                    f"it answers {answer.code} {http.client.responses.get(answer.code, '')}".rstrip(),
                    may_pass=answer.code in (408, 425, 429) or answer.code >= 500,
                    retry_after=seconds_of(answer.headers.get("Retry-After", ""), time.time(), self._retry_after_unit),
                ) from None
        except (OSError, http.client.HTTPException) as error:
            raise _unreached(error.reason if isinstance(error, urllib.error.URLError) else error) from None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow with a GET that has no message, and call that a success."""

    def redirect_request(self, *arguments: object) -> None:
        return None


def _unreached(error: object) -> Undelivered:
    if isinstance(error, ssl.SSLCertVerificationError):
        return Undelivered("its certificate is not trusted, or is another host's; SSL_CERT_FILE names authorities")
    if isinstance(error, TimeoutError):
        return Undelivered(f"it does not answer within {_ANSWER_SECONDS:g} s", may_pass=True)
    why = getattr(error, "strerror", None) or "no answer in HTTP"
    return Undelivered(f"it cannot be reached ({why})", may_pass=True)


def seconds_of(retry_after: str, now: float, unit: float = 1) -> float:
    """The header holds a number or a date. Anything else asks for no wait."""
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", retry_after.strip()):
        return min(float(retry_after) * unit, _LONGEST_RETRY_AFTER)
    try:
        return min(max(email.utils.parsedate_to_datetime(retry_after).timestamp() - now, 0), _LONGEST_RETRY_AFTER)
    except (ValueError, OverflowError):
        return 0


class Apprise(Receiver):
    def __init__(self, url: str, name: str) -> None:
        self.name = name
        with extra("notify", f"{name} is not http(s), so it"):
            import apprise
        self._service = apprise.Apprise()
        if not self._service.add(url):
            raise ValueError(f"{name} is not http(s), and Apprise does not accept it; check its scheme and its parts")

    def send(self, message: Message) -> None:
        title = f"tracker: {message.facts['event']}"
        if not self._service.notify(message.plain, title, body_format="text"):
            # It does not say which of a URL's targets have failed, and the others must not get the message again.
            targets = sum(map(len, self._service))
            raise Undelivered("Apprise cannot deliver it; `apprise -vv -b test URL` says why", may_pass=targets <= 1)


class Command(Receiver):
    """It is never run twice for one message, since what it does may not be safe to repeat."""

    name = "--notify-command"

    def __init__(self, command: str) -> None:
        if not command.strip():
            raise ValueError("--notify-command is empty; give a shell command that reads JSON from its stdin")
        self._command = command
        self._running: set[Shell] = set()

    def send(self, message: Message) -> None:
        stdin = f"{json.dumps(forms.in_full(message))}\n".encode()
        try:
            shell = Shell(self._command)
        except OSError as error:
            raise Undelivered(f"it cannot be started ({error.strerror})", may_pass=True) from None
        self._running.add(shell)
        status = shell.run(stdin, _ANSWER_SECONDS)
        self._running.discard(shell)
        if status is None:
            raise Undelivered(f"it did not end within {_ANSWER_SECONDS:g} s")
        if status:
            raise Undelivered(f"it has failed: {describe_status(status)}")

    def abandon(self) -> None:
        for shell in self._running.copy():
            shell.kill()
