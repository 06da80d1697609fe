import codecs
import subprocess
import sys

import pytest

from orchestrator import Job, JobError
from orchestrator.job import files, messages
from testing.helpers import ROOT

MINIMAL = "model: {path: m}\ndata:\n  path: d\n"


def load(tmp_path, content=MINIMAL, *overrides):
    path = tmp_path / "fox.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Job.load(path, overrides)


def test_two_keys_make_a_job_named_after_its_file(tmp_path):
    job = load(tmp_path)
    assert (job.model.path, job.data.path, job.output) == ("m", "d", "runs/fox")
    assert job.validation.holdout == 0


def test_overrides_take_their_type_from_the_schema(tmp_path):
    job = load(
        tmp_path,
        MINIMAL,
        "train.learning_rate=1e-5",
        "train.batch_size=64",
        "resources.workers=[2,8]",
        "data.flip=true",
        "model.lora={rank: 4}",
        "validation.prompts=a fox: red, #1",
        "output=2024",
    )
    assert (job.train.learning_rate, job.resources.workers, job.data.flip) == (1e-5, (2, 8), True)
    assert (job.model.lora.rank, job.validation.prompts, job.output) == (4, ["a fox: red, #1"], "2024")


@pytest.mark.parametrize("text", ["007", "no", "1e3", "2024-01-01", "12:30", "[sks] dog"])
def test_text_stays_text(tmp_path, text):
    assert load(tmp_path, MINIMAL, f"data.default_caption={text}").data.default_caption == text
    if not text.startswith("["):
        assert load(tmp_path, MINIMAL + f"  default_caption: {text}\n").data.default_caption == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_job_reads_alike_however_it_was_saved(tmp_path, encoding):
    content = (MINIMAL + "  default_caption: café\n").replace("\n", "\r\n")
    assert load(tmp_path, codecs.encode(content, encoding)).data.default_caption == "café"


def test_epochs_on_the_command_line_replace_the_files_steps(tmp_path):
    train = load(tmp_path, MINIMAL + "train: {steps: 5}\n", "train.epochs=2").train
    assert (train.steps, train.epochs) == (None, 2)


def test_an_empty_section_has_its_defaults(tmp_path):
    assert load(tmp_path, MINIMAL + "train:\n") == load(tmp_path)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", "Unknown key train.step. Did you mean train.steps?"),
        ("trian.steps=3", "Unknown key trian. Did you mean train?"),
        ("steps=3", "Did you mean train.steps?"),
        ("train.lr=3", "Did you mean train.learning_rate?"),
        ("train.resolution=3", "Did you mean data.resolution?"),
        ("model.lora.rnak=3", "Did you mean model.lora.rank?"),
        ("data.path=[{path: a, repaets: 2}]", "Did you mean data.repeats?"),
        ("resources.encoders={actor: 2}", "Did you mean resources.encoders.actors?"),
        ("resources.encoders.gpus=2", "resources.encoders.gpus is '2', but must be"),
        ("train.steps=many", "train.steps is 'many', but must be a whole number."),
        ("train.steps=0", "train.steps is '0', but must be greater than or equal to 1."),
        ("train.learning_rate=nan", "train.learning_rate is 'nan', but must be a finite number."),
        ("train.precision=fp8", "must be 'auto', 'bf16', 'fp16' or 'fp32'."),
        ("resources.workers=[4,2]", "resources.workers: a range is written [low, high]."),
        ("resources.workers=two", "must be 'auto' or a whole number or a pair"),
        ("resources.workers=2", "has work for only 1. Lower train.micro_batch_size to 4"),
        ("train.micro_batch_size=3", "train.batch_size (8) must be a multiple of train.micro_batch_size (3)."),
        ("data.encoding=klingon", "data.encoding: 'klingon' is no known encoding. Name one such as shift_jis"),
        ("data.path=[{path: a, encoding: base64}]", "'base64' is no known encoding."),
        ("data.path=", "data.path is required."),
        ("data.path.x=1", "data.path is a value"),
        ("train.steps", "Write key=value"),
    ],
)
def test_a_bad_setting_is_named_with_its_remedy(tmp_path, override, message):
    with pytest.raises(JobError) as error:
        load(tmp_path, MINIMAL, override)
    assert message in str(error.value)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "model.path is required"),
        ("- a\n- b\n", "must hold keys and values"),
        ("model:\n\tpath: m\n", "line 2.*not tabs"),
        (MINIMAL + "model: {path: other}\n", "line 4.*'model' is given twice"),
        (MINIMAL + "train: {steps: 1, epochs: 1}\n", "not both"),
        ("model: m\ndata: {path: d}", "model is 'm', but must be a section"),
        ("model: {pth: m}\ndata: {path: d}", "Did you mean model.path"),
        (b"\x89PNG\r\n\x1a\n\x01\x02", "not a YAML file"),
        (MINIMAL.encode("utf-16-le"), "saved as UTF-8"),
        ((MINIMAL + "  default_caption: 猫、犬").encode("shift_jis"), "Save it as UTF-8"),
        ("#" * 2**21, "over 1 MB"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    with pytest.raises(JobError, match=message):
        load(tmp_path, content)


def test_data_sets_inherit_the_sections_options(tmp_path):
    job = load(tmp_path, MINIMAL, "data.repeats=2", "data.path=[a, {path: b, repeats: 5}]")
    assert [(one.path, one.repeats) for one in job.data.sets] == [("a", 2), ("b", 5)]
    assert Job.from_dict(job.to_dict()).data.sets == job.data.sets
    assert [one.repeats for one in job.replace({"data.repeats": 3}).data.sets] == [3, 5]


def test_a_dumped_jobs_data_sets_follow_another_resolution_unless_they_have_their_own(tmp_path):
    job = load(tmp_path, MINIMAL, "data.resolution=64", "data.flip=true", "data.path=[a, {path: b, resolution: 64}]")
    listed = job.replace({"data.path": [one.model_dump() for one in job.data.sets]})
    for copy in (Job.from_dict(job.to_dict()), Job.from_dict(job.model_dump()), listed):
        assert [(one.resolution, one.flip) for one in copy.data.sets] == [(64, True), (64, True)]
        changed = copy.replace({"data.resolution": 128, "data.flip": False})
        assert [(one.resolution, one.flip) for one in changed.data.sets] == [(128, False), (64, False)]


def test_a_data_set_with_null_has_no_mask_and_no_references_also_once_it_is_dumped(tmp_path):
    sets = "data.path=[a, {path: b, mask: null, references: null}]"
    job = load(tmp_path, MINIMAL, "data.mask=masks", "data.references=before", sets)
    for copy in (job, Job.from_dict(job.to_dict()), Job.from_dict(job.model_dump()), job.replace({"train.seed": 1})):
        assert [(one.mask, one.references) for one in copy.data.sets] == [("masks", ["before"]), (None, [])]


def test_help_and_validation_import_neither_torch_nor_ray():
    script = """
import sys
import orchestrator
from orchestrator import cli
orchestrator.Job.load("jobs/demo.yaml")
cli.app(["--help"], standalone_mode=False)
print([name for name in ("torch", "ray") if name in sys.modules])
"""
    output = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "train" in output
    assert output.endswith("[]\n")


FOR_RAY = ("kuberay-rayjob.yaml", "runtime-env.yaml")  # test_manifests.py checks these


@pytest.mark.parametrize(
    "path", sorted(one for one in ROOT.glob("jobs/*.yaml") if one.name not in FOR_RAY), ids=lambda path: path.name
)
def test_the_ready_jobs_are_valid(path):
    job = Job.load(path)
    assert job.model.path == files.read(path)["model"]["path"]


def test_the_reference_page_is_current():
    from docs.reference import page

    assert (ROOT / "docs/job.md").read_text() == page(), "run: make docs"
    assert all(f"`{key}`" in page() for key, _ in messages.fields(Job))


def test_dotted_keys_and_pasted_spaces_in_a_file(tmp_path):
    job = load(tmp_path, "model:\n\xa0\xa0path:\xa0m\ndata.path: d\ntrain.steps: 5\ntrain: {seed: 1}\n")
    assert (job.model.path, job.data.path, job.train.steps, job.train.seed) == ("m", "d", 5, 1)
