import io

import pytest

from tracker.launching import parcels
from tracker.launching.parcels import Kind, Piece


def encoded(rank, data):
    return [piece.encode() for piece in parcels.split(Kind.RETURNED, rank, io.BytesIO(data))]


def test_parcels_pass_each_other_and_a_shells_lines():
    large, (small, end) = encoded(0, b"\n" * (2**20 + 1)), encoded(1, b"tracker-parcel returned 5 0 0\n")
    stream = b"".join([b"Welcome\n", large[0], b"no line end", small, large[1], end, large[2]])
    read = list(parcels.read(io.BytesIO(stream)))
    assert [one for one in read if isinstance(one, str)] == ["Welcome", "no line end"]
    assert [(one.rank, len(one.data)) for one in read if isinstance(one, Piece)] == [
        (0, 2**20),
        (1, 30),
        (0, 1),
        (1, 0),
        (0, 0),
    ]


@pytest.mark.parametrize("harm", [lambda data: data.replace(b"value", b"vXlue"), lambda data: data[:-32]])
def test_a_damaged_parcel_never_ends(harm):
    read = list(parcels.read(io.BytesIO(harm(b"".join(encoded(0, b"a value"))))))
    assert not [one for one in read if isinstance(one, Piece)]
