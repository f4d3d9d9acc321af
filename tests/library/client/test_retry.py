import pytest

from worker._client.retry import Retry


@pytest.mark.parametrize(
    ("waited", "crowd", "longest"), [(0, 8, 0.1), (4, 8, 0.1), (60, 8, 1.5), (0, 5000, 2), (86_400, 1_000_000, 5)]
)
def test_the_pause_between_dials_grows_with_the_wait_and_the_crowd(waited, crowd, longest):
    retry = Retry(draw=lambda: 1)
    pauses = [retry.pause(waited, crowd) for _ in range(20)]
    assert (pauses[0], pauses[-1]) == (0.01, longest)
