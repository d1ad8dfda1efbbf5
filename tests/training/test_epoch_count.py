import pytest

from silvamap.models.options.gds_mamba import GdsMambaOptions


@pytest.mark.parametrize(
    ("epoch_size", "stand_count", "expected"),
    [(100, 100, 100), (2_500, 2_500, 50), (2_500, 100, 10), (50_000, 100, 8)],
)
def test_count_epochs_follows_the_number_of_stands(epoch_size, stand_count, expected):
    assert GdsMambaOptions().count_epochs(epoch_size, stand_count) == expected
    assert GdsMambaOptions(epochs=300).count_epochs(epoch_size, stand_count) == 300
