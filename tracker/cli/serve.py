import shlex
import signal
import sys
from typing import TYPE_CHECKING, Any

import click

from tracker.cli import flags
from tracker.options import Options
from tracker.signals import ending_signals, ignore_checkpoint_signals

if TYPE_CHECKING:
    from tracker.config import Config


@click.command(cls=flags.Grouped)
@click.option("-n", "--world-size", type=int, required=True, metavar="N", help="How many workers make the group.")
@click.option("--address-file", metavar="FILE", help="Write the address here, for TRACKER_ADDRESS_FILE.")
@flags.serving
@flags.help_all
@flags.plaintext
def serve(**options: Any) -> int:
    """Form a group, relay its logs, and name its first failure.

    \b
    Examples:
      tracker serve -n 4 --address-file job
      TRACKER_ADDRESS_FILE=job python train.py    four times, on any machines that see the file
    """
    ignore_checkpoint_signals()
    import asyncio

    from tracker.config import Config

    command, line = f"tracker serve -n {options['world_size']}", shlex.join(["tracker", *sys.argv[1:]])
    config = Config(Options(**flags.given(options), _size_source="its -n", _command=command, _line=line))
    # Not asyncio.run, which would wait for the connections of frozen workers to close.
    return asyncio.new_event_loop().run_until_complete(_serve(config))


async def _serve(config: "Config") -> int:
    import asyncio

    from tracker.server.service import Service

    service = Service(config)
    received: list[int] = []

    def interrupt(number: signal.Signals) -> None:
        received.append(number)
        service.interrupt(f"by {number.name}")

    for number in ending_signals():
        asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
    ending = await service.run()
    has_succeeded = ending and ending.HasField("finished") and not service.has_lost_output
    return 128 + received[0] if received else 0 if has_succeeded else 1
