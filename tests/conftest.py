import pytest
from hypothesis import HealthCheck, settings

from runtime.bundle import list_pretrained_models
from tests.helpers.images import get_matcher, load_stereo_pair

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def photo():
    """A read-only 640x480 gray photo."""
    image = load_stereo_pair((640, 480))[0]
    image.flags.writeable = False
    return image


@pytest.fixture
def matcher():
    return get_matcher()


@pytest.fixture(params=list_pretrained_models())
def model(request):
    return request.param
