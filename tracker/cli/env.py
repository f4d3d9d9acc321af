import difflib
from typing import Any

import click

from tracker.cli.columns import aligned
from worker._common.settings import DECLARED, settings, undeclared_variables
from worker._common.text import inert


@click.command()
def env() -> int:
    """List every setting with its value, origin and meaning.

    \b
    Example:
      TRACKER_TIMEOUT=60 tracker env
    """
    rows, problems = [("VARIABLE", "VALUE", "ORIGIN", "MEANING")], []
    for name, setting in DECLARED.items():
        try:
            value = getattr(settings, name)
            shown = "(hidden)" if setting.secret and value else _shown(value, setting.var._format)
        except ValueError as error:
            shown = "(invalid)"
            problems.append(str(error))
        rows.append((setting.var.name, inert(shown), setting.origin, setting.meaning))
    click.echo("\n".join(aligned(rows, widest=40)))
    for line in [*misspellings(), *dict.fromkeys(problems)]:
        click.echo(inert(line))
    return 2 if problems else 0


def misspellings() -> list[str]:
    known = [setting.var.name.removeprefix("TRACKER_") for setting in DECLARED.values()]
    lines = []
    for name in undeclared_variables():
        alike = difflib.get_close_matches(name.upper().partition("_")[2], known, n=1)
        lines.append(f"{name} is not a setting" + (f"; did you mean TRACKER_{alike[0]}?" if alike else "."))
    return lines


def _shown(value: Any, format_: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "-" if value in (None, {}) else f"{value:g}" if isinstance(value, float) else format_(value)
