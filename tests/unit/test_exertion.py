"""What counts as work, by a rank's use of the machine."""

import math
import os
import socket

import pytest

from worker._client.exertion import Exertion
from worker._common import tcp
from worker._common.procfs import Usage


def after_a_second(cpu=0.0, io=0, printed=0, carried=0, wakes=0, connection=7):
    exertion = Exertion(0)
    exertion.use({1: Usage("S", 0, 0)}, 0)
    exertion.use_network({7: 0}, 0)
    exertion.printed(printed)
    exertion.woke(wakes)
    exertion.use_network({connection: carried}, 1)
    exertion.use({1: Usage("S", cpu, io)}, 1)
    if exertion.quiet_since < math.inf:
        return "trickles" if exertion.touched_at == 1 else "quiet"
    return "works" if exertion.transferred_at == 1 else "busy"


@pytest.mark.parametrize(
    ("use", "verdict"),
    [
        ({}, "quiet"),
        ({"cpu": 1}, "busy"),  # It may only spin.
        ({"io": 40_000}, "works"),
        ({"io": 40_000, "printed": 40_000}, "quiet"),
        ({"carried": 40_000}, "works"),
        ({"carried": 100, "wakes": 4}, "busy"),
        ({"carried": 100}, "quiet"),  # Another thread's heartbeats.
        ({"io": 1}, "trickles"),
        ({"carried": 1000}, "trickles"),
        ({"connection": 8}, "trickles"),
    ],
)
def test_only_moving_much_data_is_work_whatever_the_stack_shows(use, verdict):
    assert after_a_second(**use) == verdict


def test_the_bytes_of_a_connection_are_found_by_its_process():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        client.sendall(bytes(5000))
        with server.accept()[0] as accepted:
            accepted.recv(5000, socket.MSG_WAITALL)
            inode = os.fstat(accepted.fileno()).st_ino
            assert inode in tcp.sockets_of([os.getpid()]) and tcp.bytes_by_socket()[inode] == 5000
