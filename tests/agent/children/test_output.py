"""The order of a child's two streams, and what a waiting thread costs."""

import os
from types import SimpleNamespace
from unittest.mock import Mock

from support.lab import together
from tracker.agent.children.output import ChildOutput
from worker._common.threads import take


def test_an_error_does_not_overtake_output_that_was_held_back():
    (out, to_out), (err, to_err) = os.pipe(), os.pipe()
    loop, outbox = Mock(), Mock(is_full=True, is_stalled=False)
    loop.clock.now.return_value = 0
    output = ChildOutput(loop, SimpleNamespace(outputs=[out, err]), 0, outbox, lambda stream: False, Mock(), Mock())
    read = dict(call.args for call in loop.events.add_reader.call_args_list)
    os.write(to_out, b"step\n" * 100)
    read[out]()
    os.write(to_err, b"the error\n")
    outbox.is_full = False
    read[err]()
    output.close()
    os.close(to_out)
    os.close(to_err)
    assert [line[0] for line in output.recent][-2:] == ["step", "the error"]


def test_only_the_main_thread_wakes_while_it_waits():
    main, other = Mock(), Mock()
    take(main)
    together([other], take)
    assert ("timeout" in main.get.call_args.kwargs, "timeout" in other.get.call_args.kwargs) == (True, False)
