import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def strict_float64():
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        yield


@pytest.fixture
def lenient(strict_float64):
    """For tests that run other libraries' code, or code as users write it."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def float32(strict_float64):
    with jax.enable_x64(False):
        yield


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request, strict_float64):
    with jax.enable_x64(request.param is np.float64):
        yield request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
