"""--print-completion: the script with which a shell completes `tracker`'s commands and flags."""

import click
from click import shell_completion

SHELLS = ("bash", "zsh", "fish", "tcsh")


def print_script(context: click.Context, option: click.Parameter, shell: str | None) -> None:
    if shell and not context.resilient_parsing:
        click.echo(_script(context, shell))
        context.exit()


def files(context: click.Context, argument: click.Parameter, start: str) -> list[shell_completion.CompletionItem]:
    return [shell_completion.CompletionItem(start, type="file")]


def _script(context: click.Context, shell: str) -> str:
    root = context.find_root()
    if completer := shell_completion.get_completion_class(shell):
        return completer(root.command, {}, "tracker", "_TRACKER_COMPLETE").source()
    assert isinstance(root.command, click.Group)  # click has no script for tcsh, which gets fixed lists.
    flags = [flag[2:] for option in context.command.params for flag in option.opts if flag.startswith("--")]
    return f"complete tracker 'c/--/({' '.join(flags)})/' 'p/1/({' '.join(root.command.list_commands(root))})/'"
