from tests.cache.runs import train  # noqa: F401
from tests.models.fixtures import least_sd  # noqa: F401
