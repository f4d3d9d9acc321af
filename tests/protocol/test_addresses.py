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
