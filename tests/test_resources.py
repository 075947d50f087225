import pytest

from vinotap_service.resources import available_memory, cpu_quota

VERSION_2 = {
    "own": "0::/pod/box\n",
    "pod/cpu.max": "250000 100000",
    "pod/box/cpu.max": "max 100000",
    "pod/memory.max": "max",
    "pod/box/memory.max": "5000",
    "pod/box/memory.stat": "anon 1000\nfile 3000\n",
}
VERSION_1 = {
    "cpu/cpu.cfs_quota_us": "250000",
    "cpu/cpu.cfs_period_us": "100000",
    "memory/memory.limit_in_bytes": "5000",
    "memory/memory.stat": "total_cache 3000\ntotal_rss 1000\n",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_containers_limits_are_found(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert cpu_quota(tmp_path, tmp_path / "own") == 2
    assert available_memory(tmp_path, tmp_path / "own") == 4000


def test_without_a_container_the_machine_is_the_limit(tmp_path):
    assert cpu_quota(tmp_path, tmp_path / "own") is None
    assert available_memory(tmp_path, tmp_path / "own") > 2**26
