import pytest

import swath


@pytest.fixture(scope="module")
def pipeline():
    """In process. Each request names its model."""
    with swath.Pipeline(model="water-index") as started:
        yield started
