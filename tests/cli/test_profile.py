"""Which rank `tracker profile` says is different."""

import pytest

from tracker import profiles
from tracker_proto.v1 import tracker_pb2 as pb


def profile(waiting, *lines):
    work = [pb.Glances(count=(100 - waiting) // len(lines), stack=line) for line in lines]
    return [pb.Glances(count=waiting, stack=lines[0], leaf="torch/autograd/graph.py:9", may_wait=True), *work]


@pytest.mark.parametrize("lines", [["train.py:9"], [f"model.py:{line}" for line in range(10)]], ids=["one", "many"])
def test_a_straggler_differs_whether_its_work_is_on_the_line_that_also_waits_or_spread_over_many(lines):
    by_rank = {0: profile(90, *lines), 1: profile(20, *lines), 2: profile(90, *lines)}
    assert [odd["rank"] for odd in profiles.merge(by_rank, 5)["differing"]] == [1]
    assert profiles.merge(dict.fromkeys(by_rank, by_rank[1]), 5)["differing"] == []
