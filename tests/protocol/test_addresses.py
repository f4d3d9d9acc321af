from string import ascii_lowercase, digits

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracker_proto.address_file import AddressFile
from tracker_proto.addresses import Address, parse_address, parse_addresses
from worker._common import address_file, hostlist

labels = st.text(ascii_lowercase, min_size=1, max_size=5)
names = st.builds(
    lambda first, rest, domain: ".".join([first + rest, *domain]),
    st.sampled_from(ascii_lowercase),
    st.text(f"{ascii_lowercase}{digits}-", max_size=8),
    st.lists(labels, max_size=2),
)
addresses = st.builds(Address, names | st.ip_addresses().map(str), st.integers(1, 65535))
words = st.text(f"{ascii_lowercase}{digits}=#_-", max_size=12)


@given(addresses)
def test_an_address_reads_back(address):
    assert parse_address(str(address)) == address


@given(st.text("[]:,;-.019afN /#=\n", max_size=20) | st.text(max_size=20))
def test_any_text_is_parsed_or_raises_a_value_error(text):
    for parse in (parse_addresses, address_file.parse, hostlist.expand):
        try:
            assert parse(text) == parse(f" {text}\r\n")
        except ValueError as error:
            assert str(error)


@pytest.mark.parametrize("text", ["a:1,b", " A:1 , B ", "a:1;b", "a:1\r\nb\r\n", "a : 1 b", "a:1,,b:29600,a:1,"])
def test_lists_as_people_type_them(text):
    assert parse_addresses(text) == [("a", 1), ("b", 29600)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a:0", "bad port"),
        ("a:70000", "bad port"),
        ("a:", "bad port"),
        (":80", "not an"),
        ("29600", "not an"),
        ("tcp://a:1", "URL"),
    ],
)
def test_a_malformed_address_names_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_address(text)


@given(st.lists(addresses, min_size=1, max_size=4, unique=True), words.filter(lambda word: word[:1] != "#"), words)
def test_an_address_file_reads_back(listed, job, token):
    content = AddressFile(tuple(listed), "6f1c9e", job, token, "listening")
    assert address_file.parse(str(content)) == content


def test_an_address_file_as_people_save_it(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"\xef\xbb\xbf# mine\r\n\r\n a:1 , b # why\r\nJOB = 7 # the job\r\nnew_key=1\r\nState=Finished")
    assert address_file.read(str(path)) == AddressFile((("a", 1), ("b", 29600)), job="7", state="finished")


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
