"""--env, and which of the caller's variables reach the other hosts under --ssh."""

import os
import re
from collections.abc import Collection, Mapping, Sequence

_OF_THE_LOGIN = (
    r"_|HOME|USER|LOGNAME|SHELL|SHLVL|MAIL|PWD|OLDPWD|TERM|COLUMNS|LINES|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|STY|WINDOW"
    r"|KRB5CCNAME|GPG_TTY|XDG_(RUNTIME_DIR|SEAT|VTNR|SESSION_\w+)|(SSH_|DBUS_|TMUX)\w*"
)
_OF_THE_HOST = (
    r"HOST|HOSTNAME|HOSTTYPE|MACHTYPE|OSTYPE|\w+_VISIBLE_DEVICES|ZE_AFFINITY_MASK|GPU_DEVICE_ORDINAL|CUDA_MPS_\w+"
    r"|TRACKER_(ADDRESS|ADDRESS_FILE|ADVERTISE|TASK_ID|LABELS)"
)
_OF_THE_SCHEDULERS_TASK = (
    r"SLURM_(PROCID|LOCALID|NODEID|GTIDS|TASK_PID|\w+_ON_NODE|JOB_GPUS|STEP_GPUS|CPU_BIND\w*|TOPOLOGY_ADDR\w*)"
    r"|SLURMD_NODENAME|PBS_(NODENUM|VNODENUM|TASKNUM)|(OMPI_COMM_|PMI_|PMIX_|MPI_LOCAL|JSM_NAMESPACE_)\w*"
)
_STAYING = "|".join((_OF_THE_LOGIN, _OF_THE_HOST, _OF_THE_SCHEDULERS_TASK))


def apply(entries: Sequence[str]) -> set[str]:
    """Sets those of --env here, where the ranks inherit them. Returns their names. Raises ValueError."""
    names = set()
    for entry in entries:
        name, equals, value = entry.partition("=")
        if not re.fullmatch(r"[^\s=]+", name := name.strip()):
            raise ValueError("--env takes NAME or NAME=VALUE, and may be repeated for each variable")
        if equals:
            os.environ[name] = value
        elif name not in os.environ:
            raise ValueError(f"--env {name} passes on a variable that is not set; export it, or write {name}=VALUE")
        names.add(name)
    return names


def for_other_hosts(variables: Mapping[str, str], added: Collection[str]) -> dict[str, str]:
    """As under `srun`, all go along, except those that would describe the wrong host or login there."""
    return {name: value for name, value in variables.items() if name in added or not re.fullmatch(_STAYING, name)}
