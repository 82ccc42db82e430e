import pytest

from tests.support.fronts import FakeModel


@pytest.fixture
def fake(monkeypatch):
    return FakeModel(monkeypatch)
