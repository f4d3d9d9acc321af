"""A story for people."""

from tracker.records import words


def test_a_host_is_named_with_all_its_ranks_or_only_counted():
    rows = [{"host": f"gpu{rank // 2}", "first_rank": rank, "ranks": 1, "role": None} for rank in range(20)]
    *named, counted = words.places({"hosts": rows}).split("; ")
    assert [place.split()[-1] for place in named] == [f"gpu{number}" for number in range(8)]
    assert counted == "and 2 more hosts"
