import functools

import pytest

from support import tiny


@pytest.fixture(scope="session")
def target_of(tmp_path_factory):
    return functools.cache(lambda family: tiny.Target(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def head_of(tmp_path_factory, target_of):
    """`head_of(family, **changes to the Plan)`, trained once."""

    @functools.cache
    def train(family, **changes):
        folder = tmp_path_factory.mktemp("head")
        return tiny.TrainedHead(folder, target_of(family), **changes)

    return train


@pytest.fixture(scope="session")
def target(target_of):
    return target_of("llama")


@pytest.fixture(scope="session")
def head(head_of):
    return head_of("llama")
