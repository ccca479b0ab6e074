import pytest

from ninfer_cli.base.memory import free_host_bytes


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "5000\n", "memory.stat": "anon 1000\nfile 3000\n"},
        {"memory/memory.limit_in_bytes": "5000\n", "memory/memory.stat": "total_cache 3000\ntotal_rss 1000\n"},
    ],
    ids=["v2", "v1"],
)
def test_a_container_limit_counts_but_the_page_cache_does_not(tmp_path, files):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert free_host_bytes(tmp_path) == 4000


def test_without_a_limit_the_machine_decides(tmp_path):
    (tmp_path / "memory.max").write_text("max\n")
    assert free_host_bytes(tmp_path) > 2**20
