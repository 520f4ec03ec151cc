"""Marks that keep some of a costly test's variants in `make test-fast`, and leave the rest to `make test`."""

import pytest

from tests.models import byte_level_tokenizer, sentencepiece_tokenizer

slow_with_sentencepiece = pytest.mark.parametrize(
    "writer",
    [byte_level_tokenizer, pytest.param(sentencepiece_tokenizer, marks=pytest.mark.slow)],
    ids=["bpe", "sentencepiece"],
    indirect=True,
)


def seeds(count, *, fast):
    """Runs a test with `count` seeds, and marks all but the first `fast` as slow."""
    params = [pytest.param(seed, marks=pytest.mark.slow if seed >= fast else ()) for seed in range(count)]
    return pytest.mark.parametrize("seed", params)
