"""Models on the hub and in object storage: which files are fetched, and what an outage is taken for."""

import json
import pickle
import shutil

import pytest
import torch
from huggingface_hub import constants, snapshot_download

from orchestrator import JobError
from orchestrator.errors import Outage
from orchestrator.job import Model
from orchestrator.models import catalog
from orchestrator.models.io import hub as model_hub
from orchestrator.models.io.files import ModelFiles
from orchestrator.storage.copies import copies_folder
from testing import hub as stand_in
from testing.helpers import write
from testing.in_process import Listener, train_here
from testing.pipelines import job_of, stock

PINNED = Model(path="owner/both", revision=stand_in.COMMIT)
PARTS = ("unet", "vae", "text_encoder")


@pytest.fixture(scope="module")
def repositories(least_sd, tmp_path_factory):
    """`both` is sharded, and has every duplicate. `half` has fp16 weights alone."""
    folder, pipeline = tmp_path_factory.mktemp("repositories"), stock(least_sd)
    pipeline.save_pretrained(folder / "both", max_shard_size="40KB")
    pipeline.vae.save_pretrained(folder / "both/vae", safe_serialization=False)
    pipeline.to(torch.float16).save_pretrained(folder / "half", variant="fp16", max_shard_size="40KB")
    shutil.copytree(folder / "half", folder / "both", dirs_exist_ok=True)
    write(folder / "both/v1-5-pruned.safetensors", "a checkpoint")
    assert (folder / "both/unet/diffusion_pytorch_model.safetensors.index.json").exists()
    return {f"owner/{name}": folder / name for name in ("both", "half")}


@pytest.fixture
def hub(repositories, tmp_path):
    with stand_in.server(tmp_path) as server:
        server.repositories |= repositories
        yield server


def loaded(model):
    family = catalog.identify(model)
    tokens = family.tokenizer("text_encoder")("a fox")["input_ids"]
    return {part: family.load(part, torch.float32).state_dict() for part in PARTS} | {"tokens": torch.tensor(tokens)}


def duplicates(names):
    return [name for name in names if "fp16" in name or name.endswith((".bin", "pruned.safetensors"))]


def test_a_cached_pinned_model_trains_and_exports_with_no_request(hub, photos, tmp_path):
    job = job_of("owner/both", photos, tmp_path / "run", "model.method=full", "train.steps=1")
    train_here(job)
    assert duplicates(hub.taken("GET")) == [] and len(set(hub.taken("GET"))) == len(hub.taken("GET"))
    hub.new_process()
    run = train_here(job.replace({"train.steps": 2}))
    assert run.summary["steps"] == 2 and stock(run.export(tmp_path / "exported")).vae is not None
    assert hub.requests == []


@pytest.mark.parametrize("offline", [False, True])
def test_a_model_that_another_program_downloaded_needs_no_hub(hub, least_sd, monkeypatch, offline):
    snapshot_download("owner/both", ignore_patterns=["*fp16*", "*.bin"])
    hub.new_process()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    torch.testing.assert_close(loaded(PINNED), loaded(Model(path=str(least_sd))), rtol=0, atol=0)
    assert hub.requests == []


@pytest.mark.parametrize(
    "name",
    [
        "model_index.json",
        "scheduler_config.json",
        "unet/diffusion_pytorch_model.safetensors",
        "-00002-",
        "tokenizer.json",
    ],
)
def test_an_outage_is_never_taken_for_a_missing_file_and_the_same_command_then_works(hub, least_sd, name):
    hub.failure = lambda _, asked: 503 if name in asked else None
    with pytest.raises(Outage, match=r"owner/both \(HTTP 503\). Run the same command again"):
        loaded(PINNED)
    assert duplicates(hub.taken("GET")) == []
    hub.failure = lambda *_: None
    torch.testing.assert_close(loaded(PINNED), loaded(Model(path=str(least_sd))), rtol=0, atol=0)


@pytest.mark.parametrize(("status", "times"), [(429, 7), (503, 1)])
def test_a_failed_download_is_retried(hub, monkeypatch, status, times):
    monkeypatch.setattr(model_hub, "ASKING_SECONDS", 60)
    files, failures = ModelFiles.find("owner/both", None), [status] * times  # one more than the library bears
    hub.failure = lambda method, _: failures.pop() if failures and method == "GET" else None
    assert files.config("vae/config.json")["_class_name"] == "AutoencoderKL" and not failures


def test_a_config_is_absent_only_if_the_hub_says_so(hub, monkeypatch):
    files = ModelFiles.find("owner/both", None)
    assert files.config("absent.json") is None
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert files.config("absent.json") is None
        with pytest.raises(JobError, match=r"HF_HUB_OFFLINE is set\. Unset it"):
            files.config("vae/config.json")
    assert files.config("vae/config.json")
    hub.failure = lambda *_: 404  # without the hub's own headers, as a mirror answers
    assert files.config("mirrored.json") is None


def test_the_variant_is_chosen_once_and_is_part_of_the_identity(hub):
    both, half = (catalog.identify(Model(path=name)) for name in ("owner/both", "owner/half"))
    assert both.encoder_identity("text_encoder") == f"owner/both@{stand_in.COMMIT}/text_encoder+tokenizer"
    assert half.encoder_identity("vae") == f"owner/half@{stand_in.COMMIT}/vae vae.fp16"
    hub.new_node("second")
    pickle.loads(pickle.dumps(half)).load("vae", torch.float32)
    assert all("fp16" in name or name.endswith("config.json") for _, name in hub.requests)


def test_a_run_reports_its_variant_and_keeps_to_it(hub, photos, tmp_path, monkeypatch):
    snapshot_download("owner/both", allow_patterns=["*fp16*", "*config.json", "model_index.json", "tokenizer/*"])
    job = job_of("owner/both", photos, tmp_path / "run")
    for steps, offline in ((1, True), (2, False)):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        hub.new_process()
        train_here(job.replace({"train.steps": steps}), listener := Listener())
        assert any("fp16 for vae, fp16 for text_encoder, fp16 for unet" in line for line in listener.shown)
        assert hub.taken("GET") == []


def test_an_export_names_an_optional_part_that_the_hub_withheld(hub, tmp_path, logged):
    folder = hub.repositories["owner/more"] = shutil.copytree(hub.repositories["owner/half"], tmp_path / "more")
    extra = {"feature_extractor": ["transformers", "CLIPImageProcessor"]}
    write(folder / "model_index.json", json.dumps(json.loads((folder / "model_index.json").read_text()) | extra))
    write(folder / "feature_extractor/preprocessor_config.json", "{}")
    files = ModelFiles.find("owner/more", None)
    hub.failure = lambda _, name: 503 if "feature_extractor" in name else None
    assert not (files.folder(without=PARTS) / "feature_extractor").exists()
    assert "the export has no feature_extractor" in logged[0]
    hub.failure = lambda *_: None
    assert (files.folder(without=PARTS) / "feature_extractor/preprocessor_config.json").exists()


def test_from_a_uri_one_set_of_weights_is_copied(hub, least_sd):
    def copied():
        return [str(file) for file in (copies_folder() / "models").rglob("[!.]*") if file.is_file()]

    model = Model(path=f"hf://owner/both@{stand_in.COMMIT}")
    base = catalog.identify(model).files.folder(without=["unet"])
    assert list(base.glob("vae/*.safetensors")) and not (base / "unet").exists()
    torch.testing.assert_close(loaded(model), loaded(Model(path=str(least_sd))), rtol=0, atol=0)
    assert duplicates(name.partition("/models/")[2] for name in copied()) == []
