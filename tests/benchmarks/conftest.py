import gc

import pytest


@pytest.fixture(autouse=True)
def frozen_heap():
    """Each sample begins with a collection, which would walk every library that a test imports."""
    gc.freeze()
    yield
    gc.unfreeze()
