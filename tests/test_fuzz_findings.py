"""The fuzzer's seeds, and each input with which it has broken a parser. The targets hold the assertions."""

import pytest

from tests.fuzz.targets import FOUND, SEEDS


@pytest.mark.parametrize("target", SEEDS)
def test_the_target_holds(target):
    for data in [*SEEDS[target], *(file.read_bytes() for file in FOUND.glob(f"{target.__name__}-*"))]:
        target(data)
