"""Loose images on the hub cost one download each, and few API calls."""

from types import SimpleNamespace

import pytest

from orchestrator.errors import Outage
from orchestrator.storage import Location, copies
from orchestrator.storage import hub as backend
from testing import hub as stand_in
from testing.helpers import epoch_of, picture, write

PINNED = f"hf://datasets/owner/photos@{stand_in.COMMIT}"
NAMES = [f"{number // 2}/{number} #é.png" for number in range(16)]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "_LEAST_FREE_BYTES", 0)
    for number, name in enumerate(NAMES):
        write(tmp_path / "photos" / name, picture(number))
    with stand_in.server(tmp_path) as server:
        server.repositories["owner/photos"] = tmp_path / "photos"
        yield server


def test_an_image_is_downloaded_once_a_node_and_no_folder_is_listed(hub, tmp_path):
    for downloads in (NAMES, []):
        hub.new_process()
        for name in NAMES:
            image, content = Location.parse(PINNED) / name, (tmp_path / "photos" / name).read_bytes()
            assert (image.read(0, 16), image.read(), image.read(10**6, 1)) == (content[:16], content, b"")
        assert hub.requests == [("GET", name) for name in downloads]


def test_a_data_set_reads_as_its_folder_does(hub, tmp_path):
    assert epoch_of("owner/photos", "data.default_caption=a") == epoch_of(
        str(tmp_path / "photos"), "data.default_caption=a"
    )
    assert sorted(hub.taken("GET")) == sorted(NAMES)
    assert len(hub.taken("API")) <= 3


def test_versions_in_many_folders_come_from_one_listing(hub):
    root = Location.parse("hf://datasets/owner/photos")
    listed = {entry.path: entry.version for entry in root.walk()}
    hub.new_process()
    assert {name: (root / name).stat().version for name in NAMES} == listed
    assert len(hub.taken("API")) == 5  # the repository, three folders, and all the rest


def test_a_copy_is_not_taken_for_a_later_commit(hub, tmp_path):
    root = Location.parse("hf://datasets/owner/photos")
    (root / NAMES[0]).read()
    write(tmp_path / "photos" / NAMES[0], b"mended")
    hub.commit = "d" * 40
    assert {entry.path: entry.size for entry in root.walk()}[NAMES[0]] == 6
    assert (root / NAMES[0]).read() == b"mended"


def test_other_files_and_large_images_are_read_by_range(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "_LARGEST_KEPT", 4)
    for name in ("a.parquet", "large.png"):
        write(tmp_path / "photos" / name, b"0123456789")
        file = Location.parse(PINNED) / name
        assert [file.read(), file.read(2, 2), file.read(3, 5), file.read(10, 1)] == [
            b"0123456789",
            b"23",
            b"34567",
            b"",
        ]
    assert not (copies.copies_folder() / "images").exists()


def test_the_copies_stay_within_their_limit(hub, monkeypatch):
    monkeypatch.setattr(copies, "KEPT_BYTES", 256 * 10)
    for number in range(100):
        copies.keep(str(number), b"123456")
    sizes = [file.stat().st_size for file in copies.copies_folder().rglob("*") if file.is_file()]
    folders = list((copies.copies_folder() / "images").iterdir())
    assert sizes == [6] * len(folders) and len(folders) < 100


@pytest.mark.parametrize("header", [{"RateLimit": '"resolvers";r=0;t=200'}, {"Retry-After": "200"}])
def test_a_rate_limit_is_waited_out_though_it_is_longer_than_an_outage_may_be(hub, monkeypatch, logged, header):
    monkeypatch.setattr(backend, "time", SimpleNamespace(sleep=(waits := []).append))
    hub.failure = lambda *_: None if waits else (429, header)
    assert (Location.parse(PINNED, retry_seconds=0) / NAMES[0]).read(1, 3) == b"PNG"
    assert waits == [201] and "Parquet files or tars" in logged[0]


def test_only_a_file_that_the_hub_lacks_is_missing(hub):
    root = Location.parse(PINNED, retry_seconds=0)
    with pytest.raises(FileNotFoundError):
        (root / "none.png").read()
    for failure, error in ((503, Outage), (429, Outage), ((401, {"X-Error-Code": "RepoNotFound"}), PermissionError)):
        hub.failure = lambda *_, failure=failure: failure
        with pytest.raises(error):
            (root / NAMES[0]).read()
