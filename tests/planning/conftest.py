from tests.models.fixtures import least_ddpm, least_sd  # noqa: F401
