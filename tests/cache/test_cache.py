"""Encode once: the cache's keys, limits and failures, with the stream in this process."""

import shutil
import threading

import pytest
from diffusers import StableDiffusionPipeline
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.cache import manager, policy, segments, writer
from orchestrator.cache.client import Cache
from orchestrator.cache.manager import CacheManager, CacheSettings
from orchestrator.driver import prepare
from orchestrator.job import DataSet
from orchestrator.models.families.stable_diffusion import StableDiffusion
from orchestrator.sources.captions import variants
from orchestrator.sources.images import decoding
from orchestrator.sources.listing import list_data
from orchestrator.sources.shard_cache import CachedShard
from orchestrator.storage import Location
from testing import datasets_on_disk
from testing.helpers import assert_within_rounding, command_here, counting, job_for, picture, write, write_folder
from testing.in_process import Listener
from tests.cache.runs import VARIED, encoded, segment_files


def test_off_cold_and_warm_train_the_same_weights(train, tmp_path):
    for number in range(4):
        write(tmp_path / f"data/{number:03d}.txt", "a, b, c")
    off = train(*VARIED, "train.epochs=4", "cache.enabled=false")
    assert not (tmp_path / "runs/.orchestrator-cache").exists()
    cold, warm = train(*VARIED, "train.epochs=4"), train(*VARIED, "train.epochs=4")
    assert_within_rounding(cold, off)
    assert_within_rounding(warm, off)
    assert 8 < encoded(cold)[0] < encoded(off)[0] and encoded(warm) == (0, 0)


def test_each_image_and_distinct_caption_is_encoded_once_and_never_opened_again(train, tmp_path):
    write(tmp_path / "data/001.txt", "picture 0")
    assert encoded(train("train.epochs=4", "data.repeats=2")) == (8, 7)
    assert len(segment_files(tmp_path)) <= 4
    with counting(decoding, "render") as decodes, counting(StableDiffusion, "load_encoder") as loads:
        assert encoded(train("train.seed=5", "validation.holdout=2")) == (0, 0)
    assert (decodes.call_count, loads.call_count) == (0, 0)


def test_only_what_changed_is_encoded_again(train, tmp_path):
    train()
    write(tmp_path / "data/003.png", picture(99))
    assert encoded(train()) == (1, 0)
    write(tmp_path / "data/004.txt", "another caption")
    edited = train()
    assert encoded(edited) == (0, 1)
    assert_within_rounding(edited, train("cache.enabled=false"))


def test_keys_cover_size_crop_flip_weights_and_precision(train, least_sd, tmp_path):
    square = "data.max_aspect=1"
    assert encoded(train(square)) == (8, 8)
    assert encoded(train(square, "data.resolution=32")) == (8, 0)
    assert encoded(train(square, "data.flip=true", "train.epochs=10")) == (8, 0)
    # Five of the pictures are not square, and each gains its two ends.
    assert encoded(train(square, "data.crop=random", "data.crop_variants=3", "train.epochs=14")) == (10, 0)
    assert encoded(train(square, "train.precision=bf16")) == (8, 8)

    pipeline = StableDiffusionPipeline.from_pretrained(least_sd)
    pipeline.unet.conv_in.bias.data += 1
    pipeline.unet.save_pretrained(shutil.copytree(least_sd, tmp_path / "other") / "unet")
    assert encoded(train(square, f"model.path={tmp_path / 'other'}")) == (0, 0)
    for part, expected in (("vae", (8, 0)), ("text_encoder", (0, 8))):
        next(getattr(pipeline, part).parameters()).data += 0.01
        getattr(pipeline, part).save_pretrained(tmp_path / "other" / part)
        assert encoded(train(square, f"model.path={tmp_path / 'other'}")) == expected


def test_a_file_changed_since_the_listing_is_not_cached_under_its_old_key(train, tmp_path, monkeypatch):
    file, original = tmp_path / "data/000.png", prepare.begin
    shutil.copy2(file, tmp_path / "as-listed.png")
    monkeypatch.setattr(prepare, "begin", lambda config: (original(config), write(file, picture(99))))
    train()
    monkeypatch.undo()
    shutil.copy2(tmp_path / "as-listed.png", file)
    restored = train()
    assert encoded(restored) == (1, 0)
    assert_within_rounding(restored, train("cache.enabled=false"))


def test_urls_that_differ_only_in_their_query_are_different_images(train, tmp_path, web):
    write(web.folder / "get", picture(0))
    table = write(tmp_path / "urls.csv", f"url,text\n{web.url}/get?id=1,a\n{web.url}/get?id=2,a\n")
    assert encoded(train(f"data.path={table}")) == (2, 1)
    web.seen.clear()
    assert encoded(train(f"data.path={table}")) == (0, 0) and web.seen == []


@pytest.mark.parametrize("name", ["parquet", "compressed_tars"])
def test_a_warm_run_reads_no_shard(train, tmp_path, name):
    items = datasets_on_disk.photographs(12, [(32, 32)])
    items[5] = (b"not an image", "")
    options = (f"data.path={datasets_on_disk.WRITERS[name](tmp_path / name, items, 2)}", "data.window_samples=4")
    assert encoded(train(*options)) == (11, 11)
    with counting(CachedShard, "__init__") as reads:
        assert encoded(train(*options)) == (0, 0)
    assert reads.call_count == 0


def test_a_one_pass_run_reads_but_writes_only_if_asked(train, tmp_path):
    listener = Listener()
    train("train.steps=2")
    assert encoded(train("train.epochs=1", listener=listener)) == (8, 8)
    assert segment_files(tmp_path) == [] and "sees each sample once" in cache_line(listener)
    train("train.epochs=1", "cache.write=always")
    assert encoded(train("train.epochs=1")) == (0, 0)


@pytest.mark.parametrize(
    ("regular", "length", "draws", "writes"),
    [
        (0, "epochs=2", 16, True),
        (0, "steps=2", 8, False),
        (0, "steps=3", 12, True),
        (30, "epochs=3", 48, True),
        (30, "steps=4", 16, False),
        (30, "steps=5", 20, True),
        (2, "steps=2", 8, True),
    ],
)
def test_the_draws_allow_for_the_holdout_and_regularisation(sd, photos, tmp_path, regular, length, draws, writes):
    sets = [{"path": str(photos)}]
    sets += [{"path": str(write_folder(tmp_path / "class", regular)), "regularization": True}] if regular else []
    job, family = prepare.identify(job_for(sd, sets, tmp_path / "run", f"train.{length}", "validation.holdout=15"))
    listing = list_data(job.data)
    assert policy.count_draws(job, listing) == draws
    assert bool(policy.choose(job, family, listing, ["fp32"]).writes) == writes


def test_the_forecast_is_close_and_text_gives_way_when_both_do_not_fit(train, tmp_path, least_sd):
    listener = Listener()
    run = train("cache.max_gb=2e-5", "data.max_aspect=1", listener=listener)
    assert "up to 16.4 kB of latents and 20.5 kB of text" in cache_line(listener)
    assert "latents alone" in cache_line(listener)
    assert sum(file.stat().st_size for file in segment_files(tmp_path, "latents")) == pytest.approx(16_400, rel=0.06)
    assert segment_files(tmp_path, "text") == [] and encoded(run) == (8, 16)


def test_the_size_limit_holds_and_costs_one_warning(train, tmp_path):
    listener = Listener()
    run = train("cache.max_gb=1e-5", listener=listener)
    assert 5000 < sum(file.stat().st_size for file in segment_files(tmp_path)) <= 10_000
    assert sum("cache.max_gb" in text for text in listener.messages) == 1
    assert_within_rounding(run, train("cache.enabled=false"))


def test_the_outlook_counts_what_the_size_limit_leaves_to_encode(train):
    job, family = prepare.identify(train("data.max_aspect=1").job)

    def outlook(limit):
        return policy.outlook(job.replace({"cache.max_gb": limit / 1e9}), family, list_data(job.data), "fp32")

    assert (outlook(10**6), outlook(20_000), outlook(8192.5)) == ((8, 36_864), (8, 16_384), (12, 8192))


@pytest.mark.parametrize("error", ["nearly full", "full", "not a folder"])
def test_a_cache_that_cannot_be_written_costs_a_warning(train, tmp_path, monkeypatch, error):
    def no_space(*_):
        raise OSError(28, "No space left on device")

    reference, listener, overrides = train("cache.enabled=false"), Listener(), []
    if error == "nearly full":  # what is left is kept for the checkpoints
        monkeypatch.setattr(manager, "free_bytes", lambda folder: manager.DISK_RESERVE + 100_000)
    elif error == "full":
        monkeypatch.setattr(segments, "write", no_space)
    else:
        overrides = [f"cache.path={write(tmp_path / 'file', 'mine')}"]
    assert_within_rounding(train(*overrides, listener=listener), reference)
    assert len(listener.messages) == 1 and "cache" in listener.messages[0] and segment_files(tmp_path) == []


@pytest.mark.parametrize(("damage", "lost"), [("entry", 1), ("table", 8), ("cut", 8), ("empty", 8)])
def test_a_damaged_segment_costs_a_warning_and_one_encoding(train, tmp_path, monkeypatch, damage, lost):
    monkeypatch.setattr(manager, "COMMIT_SECONDS", 1000)
    reference, listener = train(), Listener()
    (file,) = segment_files(tmp_path, "latents")
    data = bytearray(file.read_bytes())
    data[{"entry": 500, "table": -30}.get(damage, 0)] ^= 1
    file.write_bytes({"cut": data[:-100], "empty": b""}.get(damage, data))
    run = train(listener=listener)
    assert encoded(run) == (lost, 0) and ["is damaged" in text for text in listener.messages] == [True]
    assert_within_rounding(run, reference)
    listener = Listener()
    assert encoded(train(listener=listener)) == (0, 0) and listener.messages == []


def test_two_runs_write_one_cache_at_once(tmp_path, monkeypatch, logged):
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 2000)
    settings = CacheSettings(Location.parse(tmp_path), {"text": {"fp32": "text/fp32-0"}}, frozenset(["text"]), 10**9)
    entries = {b"%016d" % number: bytes([number]) * 300 for number in range(200)}

    def run(keys):
        own = Cache(settings, CacheManager(settings)).writer
        for key in keys:
            own.put("text", "fp32", {key: entries[key]})
        own.flush()

    threads = [threading.Thread(target=run, args=(keys,)) for keys in (list(entries)[:150], list(entries)[50:])]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    later = Cache(settings, CacheManager(settings))
    assert later.get([("text", key) for key in entries]) == list(entries.values()) and logged == []
    shutil.rmtree(tmp_path / "text")  # pruned under a running job
    assert later.get([("text", key) for key in entries]) == [None] * 200 and len(logged) == 1


def test_a_warm_epoch_from_s3_reads_the_caches_bytes_about_once(train, tmp_path, s3):
    write_folder(tmp_path / "data", 40)
    for number in range(20):
        write(tmp_path / f"data/{number:03d}.txt", "a shared one")
    options = ("cache.path=s3://bucket/cache", "data.resolution=32", "data.caption_dropout=0.1")
    cold = train(*options, "train.epochs=3")
    stored = sum(segment.size for segment in segments.listed(Location.parse("s3://bucket/cache")))
    s3.control()
    assert encoded(train(*options, "train.epochs=1")) == (0, 0)
    assert 0.9 < s3.control()["bytes"] / stored <= 1.2

    s3.control(status=503)
    listener = Listener()
    assert_within_rounding(train(*options, "train.epochs=3", "data.outage_seconds=0.2", listener=listener), cold)
    assert ["cache cannot be read" in text for text in listener.messages] == [True]


def cache_line(listener):
    return next(text for text in listener.shown if text.startswith("Cache:"))


def test_show_and_prune(train, tmp_path, capsys):
    job = f"{train().path}/job.yaml"
    train("train.precision=bf16")
    mine = write(tmp_path / "runs/.orchestrator-cache/latents/notes.txt", "not the cache's")
    capsys.readouterr()
    assert command_here("cache", job, "--show", "train.precision=fp32") == 0
    shown = capsys.readouterr().out
    assert (shown.count(" 8 entries"), shown.count("this job"), shown.count("another encoder")) == (4, 2, 2)
    assert command_here("cache", job, "--prune", "train.precision=fp32") == 0
    assert {file.parent.name[:4] for file in segment_files(tmp_path)} == {"fp32"} and encoded(train()) == (0, 0)
    assert command_here("cache", job, "--prune", "cache.max_gb=0") == 0
    assert segment_files(tmp_path) == [] and mine.exists()


def test_the_stored_format_is_stable(tmp_path):
    """Version 1, byte for byte: a released cache must open in every later release."""
    folder = Location.parse(tmp_path)
    segment, _ = segments.write(folder, "text/fp32-0", {b"k" * 16: b"abc"})
    expected = b"abc" + b"k" * 16 + bytes.fromhex("03000000c2412435") + b"ORCHSEG\0\1\0\0\0"
    assert (folder / segment.path).read()[:-4] == expected
    assert segments.locations(folder, *segments.listed(folder))[b"k" * 16].read(folder) == b"abc"


@given(st.lists(st.text("abc d", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=8), st.integers(0, 3))
def test_shuffles_keep_every_tag_and_the_leading_ones_in_place(tags, keep):
    options = DataSet(path="x", shuffle_tags=True, keep_tags=keep, caption_prefix="photo,", trigger_word="sks")
    drawn = variants([", ".join(tags)], options)
    assert len(drawn) == 4 and drawn[0] == ", ".join(["sks", "photo", *tags])
    for caption in drawn:
        assert caption.split(", ")[: 2 + keep] == ["sks", "photo", *tags[:keep]]
        assert sorted(caption.split(", ")[2:]) == sorted(tags)


def test_shuffles_differ_and_the_trigger_comes_once():
    assert len(set(variants(["a, b, c, d, e, f"], DataSet(path="x", shuffle_tags=True)))) == 4
    options = DataSet(path="x", trigger_word="sks")
    assert variants(["a [trigger] dog", "sks dog", "masks"], options) == ("a sks dog", "sks dog", "sks, masks")
    assert variants([], options) == ("sks",)
