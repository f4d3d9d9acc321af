"""--restart-args is refused where it would be dropped, since the restart would then begin again at step 0."""

import shlex

import pytest

from tracker.agent.setup.flags import LaunchFlags
from tracker.agent.setup.spec import make_spec


def spec_of(command):
    return make_spec(shlex.split(command), LaunchFlags.parse({"restart_args": "--resume"}), 1)


@pytest.mark.parametrize(
    "command", ["sh -c 'cd x && train'", "/bin/bash -eo pipefail -lc train bash", "sh -c 'train $@'"]
)
def test_a_shell_that_would_drop_them_is_refused(command):
    with pytest.raises(ValueError, match="would not reach the program"):
        spec_of(command)


@pytest.mark.parametrize("command", ["""sh -c 'train "$@"' sh""", "sh -c 'train $0 $@'", "sh run.sh -c a", "env -c a"])
def test_any_other_command_takes_them(command):
    assert spec_of(command).restart_args == ["--resume"]
