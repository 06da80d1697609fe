"""A job and a seed give the samples, crops, captions, noise, timesteps and cache keys that they gave at the release."""

import pytest

from tests.released import cases
from tests.released.stored import assert_matches, expected

RELEASED = expected("seeded")


def test_a_new_run_trains_and_caches_the_same(released):
    found, wanted = cases.from_the_start(), RELEASED["from_the_start"]
    assert found["cache"] == wanted["cache"]
    assert_matches(found, wanted)


@pytest.mark.parametrize("name", cases.FAMILIES)
def test_a_family_gets_the_same_samples_noise_and_timesteps(released, name):
    found, wanted = cases.first_steps(name), RELEASED["families"][name]
    assert found["cache"] == wanted["cache"]
    assert_matches(found, wanted, name, rel=1e-4)


@pytest.mark.parametrize("case", cases.CONTROLLED)
def test_a_controlnet_gets_the_same_control_and_encodes_nothing(released, case):
    found = cases.controlled(*cases.CONTROLLED[case])
    assert (found["summary"]["images_encoded"], found["summary"]["captions_encoded"]) == (0, 0)
    assert_matches(found, RELEASED["controlled"][case], case)
