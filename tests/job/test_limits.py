"""A job past a limit is refused with the limit, and one at the limit loads."""

import pytest

from orchestrator import Job, JobError
from orchestrator.job import files
from testing.helpers import command_here, job_for, write, write_folder
from tests.job.test_job import MINIMAL, load

ARGS = MINIMAL + "  stages:\n  - filter: a:b\n    args:\n"


def nested(first, form, levels=30):
    later = (f"      a{n + 1}: &a{n + 1} {form.replace('*', f'*a{n}')}\n" for n in range(levels))
    return f"{ARGS}      a0: &a0 {first}\n{''.join(later)}"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (nested("[x]", "[*, *, *]"), "over 50,000 keys and values"),
        (nested("[]", "[*, *, *]"), "over 50,000 keys and values"),
        (nested("{x: 1}", "{<<: [*, *, *]}"), "over 50,000 keys and values"),
        (nested("x" * 10_000, "[*, *, *]", 6), "over 1 MB of text"),
        (nested("x", "[*]", 200), "nested more than 100 deep"),
        (ARGS + "      a: &a [*a]\n", r"alias \*a inside the value"),
        (ARGS + "      a: &a {<<: *a}\n", r"alias \*a inside the value"),
        (ARGS + "      a: " + "[" * 300 + "]" * 300, "nested more than 100 deep"),
        (ARGS + "      a:\n      " + "- " * 3000 + "x", "nested more than 100 deep"),
        (MINIMAL + "a." * 400 + "a: 1", "nested more than 100 deep"),
        (MINIMAL + "train: {steps: !!int many}", "does not fit its !!tag"),
        (MINIMAL + "train: {shard: !!bool perhaps}", "does not fit its !!tag"),
    ],
    ids=range(12),
)
def test_a_file_that_would_not_end_is_refused(tmp_path, content, message):
    with pytest.raises(JobError, match=message):
        load(tmp_path, content)


def test_ordinary_aliases_and_deep_args_load_and_are_stored(tmp_path):
    sets = "".join(f"  - {{<<: *first, path: d{number}}}\n" for number in range(300))
    job = load(tmp_path, f"model: {{path: m}}\ndata:\n  path:\n  - &first {{path: d, repeats: 7}}\n{sets}")
    assert [one.repeats for one in job.data.sets] == [7] * 301
    deep = load(tmp_path, ARGS + "      a: " + "[" * 90 + "]" * 90)
    assert Job.from_dict(files.parse(deep.model_dump_json(), "job.yaml")) == deep


@pytest.mark.parametrize(
    "override",
    ["data.stages=" + "[" * 3000 + "]" * 3000, "a." * 3000 + "a=1", "a." * 90 + "a=" + "[" * 90 + "]" * 90],
    ids=["brackets", "dots", "both"],
)
def test_a_deep_override_is_refused_in_a_short_line(tmp_path, capsys, override):
    assert command_here("inspect", tmp_path, override) == 2
    assert "nested more than 100 deep" in (error := capsys.readouterr().err) and len(error) < 200


def test_values_from_python_are_bounded_too():
    circular, shared = {}, ["x"]
    circular["a"] = circular
    for _ in range(5):
        shared = [shared] * 100
    for args, message in ((circular, "100 deep"), ({"a": shared}, "over 1,000,000 values")):
        settings = {"model": {"path": "m"}, "data": {"path": "d", "stages": [{"filter": "a:b", "args": args}]}}
        with pytest.raises(JobError, match=message):
            Job(**settings)
        with pytest.raises(JobError, match=message):
            Job.from_dict(settings | {"train": args})


@pytest.mark.parametrize(
    ("key", "most", "beyond"),
    [
        ("model.lora.rank", 16_384, 16_385),
        ("model.lora.targets", ["a"] * 10_000, ["a"] * 10_001),
        ("model.merge", ["a"] * 1000, ["a"] * 1001),
        ("data.path", ["a"] * 20_000, ["a"] * 20_001),
        ("data.resolution", [8] * 1024, [8] * 1025),
        ("data.stages", [{"filter": "a:b"}] * 1000, [{"filter": "a:b"}] * 1001),
        ("data.caption_prefix", "x" * 65_536, "x" * 65_537),
        ("data.path", [{"path": "a", "trigger_word": "x"}], [{"path": "a", "trigger_word": "x" * 65_537}]),
        ("data.window_mb", 1e18, 1e308),
        ("train.steps", 10**18, 10**19),
        ("train.epochs", 10**18, 10**400),
        ("train.batch_size", 2**20, 2**20 + 1),
        ("validation.holdout", 2**20, 2**20 + 1),
        ("validation.images", 100_000, 100_001),
        ("cache.max_gb", 1e18, 1e308),
        ("resources.cpus_per_worker", [1, 1e12], [1, 1e308]),
        ("resources.gpus_per_worker", 0.0001, 1e-320),
    ],
    ids=range(17),
)
def test_a_value_loads_up_to_its_limit(key, most, beyond):
    job = Job(model={"path": "m"}, data={"path": "d"})
    assert job.replace({key: most}) != job
    with pytest.raises(JobError, match=f"^{key}.*(limit|less than or equal|least share)"):
        job.replace({key: beyond})


@pytest.mark.parametrize(
    ("overrides", "message", "mended"),
    [
        (["data.repeats=1000000000"], "Lower data.repeats", "data.repeats=100"),
        (["data.path=999_cat", "data.repeats=101"], "100,899 times an epoch", "data.repeats=1"),
        ([f"data.path={['data'] * 51}", "data.repeats=100000"], "limit of 5,000,000", "data.repeats=2"),
        (
            ["validation.prompts=[a, b]", "validation.images=60000"],
            "Lower validation.images",
            "validation.images=2",
        ),
        (
            ["validation.prompts=a", "validation.images=100", "data.resolution=8192"],
            "Lower validation.images",
            "validation.images=1",
        ),
        (
            ["train.batch_size=65536", "train.micro_batch_size=65536", "data.resolution=512"],
            "Lower train.micro_batch_size",
            "train.micro_batch_size=8",
        ),
        (["model.lora.targets=[to_q, '(.*)*x']"], "'(.*)*x' takes over the limit", "model.lora.targets=.*to_(q|k)"),
        (["model.lora.targets=(?i)to_q"], "is no valid pattern", "model.lora.targets=to_q"),
        (["model.lora.targets=a{99999999999999999999}"], "is no valid pattern", "model.lora.targets=to_q"),
    ],
    ids=range(9),
)
def test_settings_that_are_too_much_together(sd, tmp_path, monkeypatch, capsys, overrides, message, mended):
    monkeypatch.chdir(tmp_path)
    for name in ("data", "999_cat"):
        write_folder(tmp_path / name, 1)
    job = write(tmp_path / "job.yaml", f"model: {{path: {sd}}}\ndata: {{path: data}}\n")
    assert command_here("inspect", job, *overrides) == 2
    assert message in capsys.readouterr().err
    assert prepared(Job.load(job, [*overrides, mended])).stream.listing.shards


def prepared(job):
    from orchestrator.driver import prepare

    return prepare.prepare(job, prepare.output_of(job, fresh=False))


def test_a_window_of_too_many_draws_is_refused(sd, photos, tmp_path):
    job = job_for(sd, [str(photos)] * 22, tmp_path / "run", "data.repeats=100000", "data.window_samples=1000000000")
    with pytest.raises(JobError, match=r"Lower data\.window_samples"):
        prepared(job)
    assert prepared(job.replace({"data.window_samples": 1_000_000})).stream.listing.shards
