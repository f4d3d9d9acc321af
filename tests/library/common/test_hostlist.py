import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker._common import hostlist


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("n[08-10]", "n08 n09 n10"),
        ("n[8-10]", "n8 n9 n10"),
        ("n[1,3-4],login", "n1 n3 n4 login"),
        ("r[1-2]n[1-2]", "r1n1 r1n2 r2n1 r2n2"),
        ("n[1-2]-ib", "n1-ib n2-ib"),
        ("a, b;c\nd", "a b c d"),
        ("10.0.0.[1-2],fd00::1", "10.0.0.1 10.0.0.2 fd00::1"),
    ],
)
def test_host_lists(text, hosts):
    assert hostlist.expand(text) == hosts.split()


@given(st.integers(0, 200), st.integers(0, 30), st.integers(1, 4))
def test_a_range_keeps_the_padding_of_its_lower_bound(first, more, width):
    expected = [f"n{number:0{width}}" for number in range(first, first + more + 1)]
    assert hostlist.expand(f"n[{first:0{width}}-{first + more}]") == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("n[3-1]", "ascending"),
        ("n[1-2", "brackets"),
        ("n[a]", "numbers"),
        ("a:4", "port or a count"),
        (",", "no host"),
        ("n[1-99999999999]", "more than 1,000,000"),
        ("r[1-2000]n[1-2000]", "more than 1,000,000"),
    ],
)
def test_bad_host_lists(text, cause):
    with pytest.raises(ValueError, match=cause):
        hostlist.expand(text)
