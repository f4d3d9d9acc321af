"""Flags that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])


def _flag(
    name: str, metavar: str, text: str, kind: Callable[[str], object] = str, **more: Any
) -> Callable[[_Command], _Command]:
    return click.option(name, metavar=metavar, help=text, type=kind, **more)


def _octal(text: str) -> int:
    if not text or text.removeprefix("0o").strip("01234567") or int(text, 8) > 0o777:
        raise ValueError(f"{text!r} is not a mode like 0640.")
    return int(text, 8)


def _together(*flags: Any) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None and value is not False and value != ()}


log_format = click.option(
    "--log-format", type=click.Choice(["text", "json"], case_sensitive=False), help="How lines are printed. [text]"
)
log_ops = _flag("--log-ops", "MODULE", "A module with your own pipeline ops.", multiple=True)
ranks = _flag("--rank", "R", "Only this rank. May be repeated.", click.IntRange(0, 2**31), multiple=True)

finding = _together(
    _flag("--address", "HOST[:PORT]", "The tracker. By default it is found as workers find it."),
    _flag("--address-file", "FILE", "The tracker's address file."),
)

serving = _together(
    _flag("--min-workers", "M", "Form with M or more, once nobody has joined for --last-call.", int),
    _flag("--last-call", "SECONDS", "See --min-workers. [10]", float),
    _flag("--spares", "S", "Let S extra workers wait for the next generation. [0]", int),
    _flag("--max-restarts", "N", "Form again after up to N failures. [0]", int),
    _flag("--sort-by", "KEYS", "What orders ranks: task, host or labels. [task,host]"),
    _flag("--hosts", "LIST", "The hosts to expect, so that the missing can be named."),
    _flag("--job", "NAME", "Refuse workers of any other job. [TRACKER_JOB]"),
    _flag("--timeout", "SECONDS", "For the group to form; 0 is no limit. [600]", float),
    _flag("--heartbeat-timeout", "SECONDS", "Silence that means death. [30]", float),
    _flag("--resume-timeout", "SECONDS", "For a dropped connection to come back. [3]", float),
    _flag("--linger", "SECONDS|forever", "Stay up after the job has ended. [0]"),
    _flag("--host", "HOST", "Listen on this address only. [all interfaces]"),
    _flag("--port", "PORT|A-B", "0 takes any. [29600, or any with --address-file]"),
    _flag("--advertise", "HOST", "The host, interface or subnet that others should dial."),
    _flag("--address-file-mode", "MODE", "The address file's permissions. [0600 with a token]", _octal),
    _flag("--http-port", "PORT", "Serve a status page and metrics.", int),
    _flag("--xgboost-port", "PORT", "Serve unmodified XGBoost workers.", int),
    _flag("--xgboost-allow", "CIDR", "A network whose XGBoost workers may connect.", multiple=True),
    click.option("--no-auth", is_flag=True, help="Admit everyone, without a token."),
    _flag("--tls-cert", "FILE", "The tracker's certificate. Turns TLS on."),
    _flag("--tls-key", "FILE", "Its key."),
    _flag("--tls-ca", "FILE", "Admit only callers with a certificate from this authority."),
    log_format,
    _flag("--log-file", "FILE", "Append a copy of the log, as JSON lines."),
    _flag("--log-pipeline", "SPEC", "Filter the log, as in \"level('warning') | ranks(0, 1)\"."),
    log_ops,
    _flag("--state", "FILE|etcd://…", "Keep a journal, so that the job outlives this tracker."),
)
