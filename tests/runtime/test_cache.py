import ctypes
import os
import random
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import loopwise as lw
from loopwise.runtime import cache as caching
from loopwise.runtime.cache import Cache
from loopwise.runtime.fingerprint import digest
from tests.runtime.test_weights import table_of
from tests.support import needs_posix, needs_proc, only_windows

SOURCE = Path(lw.__file__).parents[1]
PRELUDE = """
import os, sys, numpy as np
from loopwise.runtime.cache import Cache
cache = Cache(sys.argv[1], 1 << 20)
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def cache(folder):
    return Cache(str(folder), 1 << 20)


def start(script, folder, source=SOURCE):
    command = [sys.executable, "-c", PRELUDE + script, folder]
    environment = os.environ | {"PYTHONPATH": str(source)}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def test_arrays_come_back_aligned_and_apart_from_the_file(cache, folder):
    cache.store("key", {"weights": np.arange(1000, dtype=np.uint8), "none": np.empty((0, 3))})
    found = cache.load("key")
    next(folder.iterdir()).write_bytes(b"")
    assert found["weights"].ctypes.data % 64 == 0 and found["none"].shape == (0, 3)
    np.testing.assert_array_equal(found["weights"], np.arange(1000, dtype=np.uint8))


def test_unlike_keys_have_unlike_digests():
    keys = [1, True, 1.0, "1", b"1", (1,), ((1,),), (1, ()), ("a", "b"), ("ab",), {1: 2}, (1, 2)]
    keys += [np.zeros(shape, kind) for shape in ((), 1, (1, 1), 0) for kind in ("i4", "f4", "O")]
    assert len(set(map(digest, keys))) == len(keys)


def test_a_damaged_entry_is_rebuilt(cache, folder):
    cache.store("other", np.zeros(40))
    (other,) = folder.iterdir()
    cache.store("key", np.arange(40.0))
    (path,) = set(folder.iterdir()) - {other}
    whole, rng = path.read_bytes(), random.Random(0)
    damaged = [whole[:size] for size in range(0, len(whole), 7)] + [whole + b"x"]
    damaged += [other.read_bytes(), bytes(len(whole))]
    for at, byte in enumerate(whole):
        damaged.append(whole[:at] + bytes([byte ^ 1 << rng.randrange(8)]) + whole[at + 1 :])
    for data in damaged:
        path.write_bytes(data)
        assert cache.load("key") is None
    assert cache.recall("key", lambda: "again") == cache.load("key") == "again"


def test_the_entries_used_last_stay_within_the_bound(cache, folder):
    folder.mkdir(0o700)
    (folder / "notes.txt").write_bytes(bytes(2 << 20))
    for key in range(8):
        cache.store(key, np.zeros(300_000, np.uint8))
        for path in folder.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
        assert cache.load(0) is not None
    cache.store("too large", np.zeros(2 << 20, np.uint8))
    assert [key for key in (*range(8), "too large") if cache.load(key) is not None] == [0, 6, 7]
    assert (folder / "notes.txt").exists()


def test_the_bound_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("LOOPWISE_CACHE_MB", "5")
    assert Cache.chosen("folder").most_bytes == 5 << 20
    monkeypatch.setenv("LOOPWISE_CACHE_MB", "5 GB")
    with pytest.raises(lw.OptionError, match="LOOPWISE_CACHE_MB"):
        Cache.chosen("folder")


def share(path, is_shared=True):
    """Lets every user write `path`, or only its owner."""
    if sys.platform != "win32":
        path.chmod((0o700 if path.is_dir() else 0o600) | 0o022 * is_shared)
        return
    security, rules = ctypes.WinDLL("advapi32"), ctypes.c_void_p()
    text = "D:P(A;;FA;;;SY)(A;;FA;;;BA)(A;;FA;;;OW)" + "(A;;FA;;;WD)" * is_shared
    parse = security.ConvertStringSecurityDescriptorToSecurityDescriptorW
    assert parse(text, 1, ctypes.byref(rules), None)
    assert security.SetFileSecurityW(str(path), 4, rules)


def test_nothing_is_loaded_that_another_user_could_have_written(cache, folder):
    cache.store("key", 1)
    (path,) = folder.iterdir()
    share(path)
    assert cache.load("key") is None
    share(path, False)
    share(folder)
    with pytest.warns(UserWarning, match="another user"):
        assert cache.recall("key", lambda: 2) == 2
    share(folder, False)
    assert cache.load("key") == 1


@needs_posix("modes or numbers of users")
def test_a_folder_of_a_group_or_of_another_user_is_not_used(cache, folder, monkeypatch):
    cache.store("key", 1)
    folder.chmod(0o770)
    with pytest.warns(UserWarning, match="another user"):
        assert cache.load("key") is None
    folder.chmod(0o700)
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    with pytest.warns(UserWarning, match="another user"):
        assert cache.load("key") is None


@only_windows
def test_an_open_file_is_kept_and_is_evicted_later(cache, folder):
    cache.store("held", np.zeros(600_000, np.uint8))
    (path,) = folder.iterdir()
    os.utime(path, (0, 0))
    with path.open("rb"):
        cache.store("held", "another")
        cache.store("new", np.zeros(600_000, np.uint8))
        assert {each.suffix for each in folder.iterdir()} == {".entry"} and path.exists()
    cache.store("last", 1)
    assert not path.exists() and cache.load("new") is not None


@needs_posix("limit on the size of files")
def test_a_full_disk_leaves_nothing_behind(folder):
    script = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
print(len(cache.recall("key", lambda: np.zeros(5000))))
"""
    assert start(script, folder).communicate()[0] == "5000\n"
    assert not list(folder.iterdir())


def test_processes_race_to_write_read_and_evict(folder):
    script = """
for turn in range(300):
    key = (turn * 7 + os.getpid()) % 5
    assert (cache.recall(key, lambda: np.full(40_000, key)) == key).all()
"""
    for process in [start(script, folder) for _ in range(3)]:
        process.communicate()
        assert process.returncode == 0
    assert {path.suffix for path in folder.iterdir()} == {".entry"}
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 1 << 20


@needs_posix("limit on the size of files")
def test_a_process_is_killed_while_it_writes(cache, folder, monkeypatch):
    script = """
import resource, signal
cache.store("key", "old")
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
cache.store("key", np.zeros(5000))
"""
    (process := start(script, folder)).communicate()
    assert process.returncode == -signal.SIGXFSZ
    assert cache.load("key") == "old"
    (draft,) = folder.glob("*.draft")
    monkeypatch.setattr(caching, "_ABANDONED_SECONDS", -1)
    cache.store("key", "new")
    assert cache.load("key") == "new" and not draft.exists()


def test_other_source_has_other_entries_and_a_mix_has_none(cache, folder, tmp_path):
    copy = tmp_path / "copy"
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(SOURCE / "loopwise", copy / "loopwise", False, ignored, shutil.copyfile)
    cache.store("key", "found")
    script = f"""
print(cache.load("key"))
with open({str(copy / "loopwise/pipeline.py")!r}, "a") as file:
    file.write("# An upgrade.")
cache.store("mixed", 1)
"""
    assert [start(script, folder, copy).communicate()[0] for _ in "12"] == ["found\n", "None\n"]
    assert len(list(folder.iterdir())) == 1


KEEPS_MAPPED_FILES = sys.platform == "win32"
both_ways = pytest.mark.parametrize("maps", [False, True])


def contents(tables):
    return [table.data.tobytes() for table in tables]


def stored_tables(cache, key, *seeds):
    """Their contents. The process does not go on holding them."""
    cache.store(key, tables := [table_of(seed) for seed in seeds])
    return contents(tables)


@both_ways
def test_entries_share_their_tables_on_disk_and_in_memory(cache, folder, maps):
    cache = cache._replace(maps=maps)
    expected = stored_tables(cache, "a", 1, 2), stored_tables(cache, "b", 2, 3)
    assert len(list(folder.glob("*.table"))) == 3
    if os.name == "posix":
        assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    first, second = cache.load("a"), cache.load("b")
    assert first[1] is second[0]
    assert all(table.data.ctypes.data % 64 == 0 for table in first + second)
    if not (maps and KEEPS_MAPPED_FILES):
        shutil.rmtree(folder)
    assert (contents(first), contents(second)) == expected


def test_writing_into_a_file_does_not_reach_a_loaded_table(cache, folder):
    expected, found = stored_tables(cache, "key", 1), cache.load("key")
    for path in folder.iterdir():
        path.write_bytes(b"")
    assert contents(found) == expected


@needs_proc
def test_mapped_tables_hold_no_descriptor_and_end_with_their_use(cache, folder):
    stored_tables(cache, "key", 1, 2)
    descriptors, maps = len(os.listdir("/proc/self/fd")), Path("/proc/self/maps")
    found = cache._replace(maps=True).load("key")
    assert maps.read_text().count(str(folder)) == 2
    assert len(os.listdir("/proc/self/fd")) == descriptors
    del found
    assert str(folder) not in maps.read_text()


@both_ways
def test_a_damaged_table_is_a_miss_and_is_stored_again(cache, folder, maps):
    cache = cache._replace(maps=maps)
    expected = stored_tables(cache, "key", 1)
    (path,) = folder.glob("*.table")
    whole = path.read_bytes()
    flipped = whole[:50_000] + bytes([whole[50_000] ^ 1]) + whole[50_001:]
    damages = [partial(path.write_bytes, data) for data in (b"", whole[:-1], whole + b"x", flipped)]
    for damage in (*damages, path.unlink, partial(share, path)):
        damage()
        assert cache.load("key") is None
        stored_tables(cache, "key", 1)
        assert contents(cache.load("key")) == expected


@both_ways
def test_tables_count_towards_the_bound_and_stay_while_they_are_used(cache, folder, maps):
    cache = cache._replace(maps=maps)
    stored_tables(cache, "evicted", 100)
    expected, in_use = [table_of(100).data.tobytes()], cache.load("evicted")
    kept = folder / f"{in_use[0].name}.table" if maps and KEEPS_MAPPED_FILES else None
    for key in range(8):
        stored_tables(cache, key, 2 * key, 2 * key + 1)
        for path in folder.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
        assert cache.load(0) is not None
        files = [path for path in folder.iterdir() if path != kept]
        assert sum(path.stat().st_size for path in files) <= 1 << 20
    stored_tables(cache, "too large", *range(20, 31))
    assert [key for key in (*range(8), "too large") if cache.load(key)] == [0, 4, 5, 6, 7]
    assert (folder / f"{in_use[0].name}.table").exists() == bool(kept)
    assert contents(in_use) == expected


def test_mapping_comes_from_the_environment(monkeypatch):
    monkeypatch.delenv("LOOPWISE_CACHE_MAP", raising=False)
    assert not Cache.chosen("folder").maps
    monkeypatch.setenv("LOOPWISE_CACHE_MAP", "on")
    assert Cache.chosen("folder").maps
    monkeypatch.setenv("LOOPWISE_CACHE_MAP", "perhaps")
    with pytest.raises(lw.OptionError, match="LOOPWISE_CACHE_MAP"):
        Cache.chosen("folder")
