"""A range of timesteps, and zero terminal SNR."""

import diffusers
import pytest
import torch

from orchestrator.job import Model, Train
from orchestrator.models import catalog, zero_snr
from orchestrator.models.objectives import objective_of

COUNT = 20_000


def seen_by(family, **settings):
    """The timesteps and the noisy latents at evenly spread quantiles, with both ends."""
    seen, ones = [], torch.ones(COUNT, 1, 1, 1)
    inputs = {"clean": ones, "noise": 2 * ones, "quantiles": torch.linspace(0, 1 - 2**-24, COUNT)}
    objective = objective_of(family, Train(**settings), torch.device("cpu"))
    assert objective.loss(lambda *given: seen.extend(given) or given[0], inputs).isfinite().all()
    return seen[1], seen[0].flatten()


@pytest.mark.parametrize("distribution", ["uniform", "logit_normal"])
@pytest.mark.parametrize(("name", "scale", "shift"), [("sd", 1000, "auto"), ("sd3", 1, 3), ("flux", 1, "auto")])
def test_a_range_has_the_draws_that_rejection_would_leave(tiny, name, scale, shift, distribution):
    family = catalog.identify(Model(path=str(tiny(name))))
    settings = {"timesteps": distribution, "timestep_shift": shift, "logit_mean": 0.3, "logit_std": 1.2}
    whole = seen_by(family, **settings)[0] / scale
    cut = seen_by(family, timestep_range=(0.3, 0.7), **settings)[0] / scale
    places, kept = torch.linspace(0, 1, 21), whole[(whole >= 0.3) & (whole < 0.7)]
    torch.testing.assert_close(cut.quantile(places), kept.quantile(places), atol=1.1e-3, rtol=0)


@pytest.mark.parametrize(
    ("bounds", "first", "last"),
    [((0.7, 0.9), 700, 899), ((0, 0.29), 0, 289), ((0.5, 0.5), 500, 500), ((1, 1), 999, 999)],
)
def test_a_range_has_kohyas_timesteps(sd, bounds, first, last):
    timesteps, _ = seen_by(catalog.identify(Model(path=str(sd))), timestep_range=bounds)
    assert timesteps.unique().tolist() == list(range(first, last + 1))


def test_a_range_far_in_the_tail_is_still_spread(tiny):
    family = catalog.identify(Model(path=str(tiny("sd3"))))
    levels, _ = seen_by(family, timestep_range=(0.001, 0.003), timestep_shift=1)
    assert 0.001 <= levels.min() < levels.max() <= 0.003 and len(levels.unique()) > 0.99 * COUNT


def test_the_last_timestep_is_pure_noise(sd):
    for is_on in (False, True):
        family = catalog.identify(Model(path=str(sd), prediction="v_prediction", zero_terminal_snr=is_on))
        timesteps, noisy = seen_by(family, min_snr_gamma=5)
        assert timesteps[-1] == 999 and (noisy[-1] == 2) == is_on


@pytest.mark.parametrize("name", zero_snr.SCHEDULERS)
def test_the_schedulers_that_are_kept_start_from_pure_noise(name):
    scheduler = getattr(diffusers, name)(prediction_type="v_prediction", **zero_snr.SETTINGS)
    scheduler.set_timesteps(4)
    assert scheduler.timesteps[0] == 999 and scheduler.alphas_cumprod[-1] < 1e-7
    sample = torch.ones(1, 4, 2, 2) * scheduler.init_noise_sigma
    for timestep in scheduler.timesteps:
        sample = scheduler.step(scheduler.scale_model_input(sample, timestep) / 2, timestep, sample)[0]
    assert sample.isfinite().all()
