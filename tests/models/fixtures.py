"""Models for the tests in which the denoiser's layers play no part. A run on them costs about half."""

import pytest

from testing import models


@pytest.fixture(scope="session")
def least_sd(tmp_path_factory):
    return models.one_attention(tmp_path_factory.mktemp("least_sd"))


@pytest.fixture(scope="session")
def least_ddpm(tmp_path_factory):
    return models.one_block(tmp_path_factory.mktemp("least_ddpm"), side=16, dropout=0.1)
