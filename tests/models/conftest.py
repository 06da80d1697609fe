from tests.models.fixtures import least_sd  # noqa: F401
