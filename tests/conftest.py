import pytest
from hypothesis import HealthCheck, settings

from tests.support.checkpoints import save_tiny

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with a two-layer Llama, the byte tokenizer and a 2,048-token context."""
    return save_tiny(tmp_path_factory.mktemp("tiny"))
