from tests.models.fixtures import least_ddpm  # noqa: F401
