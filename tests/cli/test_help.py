import re

import click
import pytest
from click.testing import CliRunner

from tracker.cli.run import run
from tracker.cli.serve import serve


@pytest.mark.parametrize("command", [run, serve])
def test_help_has_the_everyday_flags_and_help_all_has_every_one(command, monkeypatch):
    monkeypatch.setattr(command, "params", [*command.params, click.Option(["--in-no-group"])])

    def listed(flag):
        result = CliRunner().invoke(command, [flag])
        assert result.exit_code == 0
        return re.findall(r"^  (?:-\w, )?(--[\w-]+)", re.split("The group:|Coming from", result.output)[1], re.M)

    few, every = listed("--help"), listed("--help-all")
    assert {"--max-restarts", "--hang-timeout", "--help-all"} < set(few) and len(few) <= 20
    assert "--in-no-group" not in few
    options = [one for one in command.params if isinstance(one, click.Option) and not one.hidden]
    assert sorted(every) == sorted(["--help", *(next(flag for flag in one.opts if flag[1] == "-") for one in options)])
