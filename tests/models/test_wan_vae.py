"""Our pass through Wan's VAE against diffusers', and what it holds at once."""

import pytest
import torch

from orchestrator.job import Model
from orchestrator.models import catalog
from orchestrator.models.families import wan, wan_vae
from orchestrator.models.tensors import normalized
from orchestrator.planning.meta import META, Tally
from testing import video_families

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


def clips_of(*shape):
    return torch.randint(256, (*shape, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def sizes_given_to(layer):
    seen = []
    layer.register_forward_pre_hook(lambda _, given: seen.append(tuple(given[0].shape)))
    return seen


@pytest.mark.parametrize("patched", [False, True])
def test_tiles_give_diffusers_latents_and_would_not_with_less_overlap(monkeypatch, patched):
    torch.manual_seed(0)
    vae, scale = video_families.vae(patched), 8 if patched else 4
    clips, most = clips_of(1, 5, 18 * scale, 23 * scale), 260 * scale**2
    wanted = vae.encode(normalized(clips)).latent_dist.mean
    seen = sizes_given_to(vae.encoder.conv_in)
    torch.testing.assert_close(wan_vae.means(vae, clips, 5, most), wanted)
    assert len(seen) == 2 * 4 and max(height * width for *_, height, width in seen) <= 260 * 4**2

    reach = wan_vae._reach
    monkeypatch.setattr(wan_vae, "_reach", lambda blocks: (reach(blocks)[0] - 1, reach(blocks)[1]))
    assert (wan_vae.means(vae, clips, 5, most) - wanted).abs().max() > 1e-4


def test_memory_hardly_grows_with_the_frames_or_the_rows():
    vae = video_families.vae().to(META)

    def peak(*shape):
        clips = torch.empty(*shape, 3, dtype=torch.uint8, device=META)
        with Tally() as tally:
            wan_vae.means(vae, clips, shape[1], 256**2)
        return tally.peak

    assert peak(1, 21, 256, 256) < 1.1 * peak(1, 9, 256, 256)
    assert peak(3, 1, 256, 256) < 1.1 * peak(1, 1, 256, 256)


def test_a_lack_of_memory_makes_smaller_tiles_and_leaves_no_state(tiny, monkeypatch, logged):
    monkeypatch.setattr(wan, "_LEAST_TILE", 64 * 64)
    family, clips = catalog.identify(Model(path=str(tiny("wan-t2v")))), clips_of(1, 5, 64, 128)
    vae, room = family.load_encoder("vae", torch.float32), [0]
    wanted = family.encode_images(vae, normalized(clips))

    def run_out(_, given):
        if given[0].shape[2] > 1 and given[0].shape[-1] > room[0]:  # in the second chunk, when there is a past
            raise torch.OutOfMemoryError

    vae.encoder.conv_in.register_forward_pre_hook(run_out)
    with pytest.raises(torch.OutOfMemoryError):
        family.encode_clips(vae, clips)
    assert len(logged) == 1 and "smaller tiles" in logged[0]
    room[0], vae.use_tiling = 64, True  # as sampling may leave it
    torch.testing.assert_close(family.encode_clips(vae, clips)["moments"], wanted)
    assert not any(map(torch.is_tensor, vae._enc_feat_map))
