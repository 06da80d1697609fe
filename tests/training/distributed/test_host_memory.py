"""The memory that is left under a cgroup's limit."""

import pytest

from orchestrator.training.distributed import host_memory

VERSION_1 = ("memory", "memory.limit_in_bytes", "total_rss 300\ntotal_cache 600\ntotal_shmem 50", str(2**63 - 4096))
VERSION_2 = ("", "memory.max", "anon 300\nfile 600\nshmem 50", "max")


@pytest.mark.parametrize(("controller", "file", "stat", "unlimited"), [VERSION_1, VERSION_2])
@pytest.mark.parametrize("limited", ["", "slurm/job"])
def test_a_limit_on_any_group_above_counts(tmp_path, monkeypatch, controller, file, stat, unlimited, limited):
    (tmp_path / "own").write_text(f"3:cpu,cpuacct:/other\n0:{controller}:/slurm/job/step\n")
    for group in ("", "slurm/job", "slurm/job/step"):
        (folder := tmp_path / controller / group).mkdir(parents=True, exist_ok=True)
        (folder / file).write_text("1000\n" if group == limited else f"{unlimited}\n")
        (folder / "memory.stat").write_text(stat)
    monkeypatch.setattr(host_memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)
    assert host_memory.free_bytes() == 650
