"""What the tracker does for a launcher, which is played by hand here."""

from support.raw import Raw
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb


def test_each_of_forty_children_can_be_sent_the_largest_value_at_once(embed):
    launcher = Raw(embed(40)).join(role="LAUNCHER", seats=40)
    launcher.hear("assignment")
    for seat in range(40):
        launcher.send(call={"id": seat + 1, "seat": seat, "op": "GET", "keys": ["k"]})
    launcher.send(call={"id": 41, "op": "SET", "keys": ["k"], "value": bytes(limits.VALUE_BYTES)})
    assert [len(launcher.hear("reply").value) for _ in range(41)] == [limits.VALUE_BYTES] * 40 + [0]


def test_a_group_waits_for_a_launcher_that_prepares_and_says_so(embed):
    tracker = embed(2, min_workers=1, last_call=0.01)
    slow = Raw(tracker)
    join = pb.Join(incarnation=slow.incarnation, role="LAUNCHER", seats=1, machine="slow")
    slow.call("Prepare", pb.Preparing(join=join, seconds=60))
    quick = Raw(tracker).join()
    assert list(quick.hear("progress").preparing) == ["slow"]
    slow.open().send(join=join)
    assert quick.hear("assignment").world_size == 2
