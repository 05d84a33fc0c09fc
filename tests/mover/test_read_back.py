"""No hot row is freed unless its copy in the lake has just been read."""

import pyarrow.parquet as pq
import pytest

from hybridproxy.iceberg import writer
from hybridproxy.ledger.ranges import HotRange
from hybridproxy.mover.trim.read_back import passes

slow = pytest.mark.slow
ALL = ["202501", "202502", "202503", "202504"]
MONTHLY = "PARTITION BY toYYYYMM(day) ORDER BY (day, id)"


class CutShortError(Exception):
    pass


def delete(path):
    path.unlink()


def truncate(path):
    path.write_bytes(path.read_bytes()[:100])


def empty(path):
    path.write_bytes(b"")


def flip(path):
    """One bit in the last column, which neither a count nor the watermark needs."""
    group = pq.read_metadata(path).row_group(0)
    chunk = group.column(group.num_columns - 1)
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    data = bytearray(path.read_bytes())
    data[start + chunk.total_compressed_size - 2] ^= 1
    path.write_bytes(data)


def oldest(table):
    return min(table.data_files(), key=lambda path: min(pq.read_table(path)["day"].to_pylist()))


def hot_rows(table):
    return int(table.sql(f"SELECT count() FROM {table.hot}"))


def assert_kept_then_repaired(table, file, damage):
    table.assert_right()  # which fills ClickHouse's caches
    damage(file)
    rows = hot_rows(table)
    said = table.trim(fails=True)
    assert file.name in said
    assert f"hybridproxy trim {table.name} --export-again" in said
    assert hot_rows(table) == rows
    assert "Replaced 1 damaged files" in table.trim("--export-again")
    assert table.sql(f"SELECT min(day) FROM {table.hot}") == "2025-03-15\n"
    table.assert_right()


@pytest.mark.parametrize(
    ("engine", "damage"),
    [
        (f"MergeTree {MONTHLY}", flip),
        pytest.param(f"MergeTree {MONTHLY}", empty, marks=slow),
        pytest.param("MergeTree ORDER BY id", delete, marks=slow),
        pytest.param("MergeTree PARTITION BY id % 3 ORDER BY day", truncate, marks=slow),
        pytest.param(f"ReplacingMergeTree {MONTHLY}", delete, marks=slow),
        pytest.param(f"SummingMergeTree {MONTHLY}", flip, marks=slow),
    ],
)
def test_a_damaged_file_stops_the_trim_and_is_exported_again(tiering, engine, damage):
    table = tiering(engine=engine, cluster="" if damage is flip else "main").fill()
    table.move("2025-03-15")
    assert_kept_then_repaired(table, oldest(table), damage)


@slow
def test_the_file_of_a_carried_row_is_read_back_too(table):
    table.move("2025-03-15")
    table.trim()
    earlier = set(table.data_files())
    table.insert("('2025-01-05', 41, '41')")
    table.move("2025-03-15")
    [carried] = set(table.data_files()) - earlier
    assert_kept_then_repaired(table, carried, delete)


@slow
def test_rows_that_only_the_damaged_file_had_are_given_up_only_when_asked(tiering):
    table = tiering(cluster="").fill()
    table.move("2025-01-11")
    table.trim()
    table.move("2025-02-01")
    table.run("maintain")
    [file] = table.data_files()
    delete(file)
    assert "100 rows of these files" in table.trim("--export-again", fails=True)
    table.trim("--export-again", "--accept-loss", "99", fails=True)
    assert table.data_files() == [file]
    assert "100 rows were given up" in table.trim("--export-again", "--accept-loss", "100")
    assert table.sql(f"SELECT count(), min(day) FROM {table.view}") == "1100\t2025-01-11\n"


@pytest.mark.slow
@pytest.mark.parametrize("keep", ["hot", "cold"])
def test_rows_that_the_lake_lacks_are_a_conflict(tiering, keep):
    table = tiering(cluster="").fill()
    table.move("2025-03-01")
    table.iceberg().delete("note = '7'")
    assert "the lake lacks 1 of its exported rows" in table.trim(fails=True)
    assert table.hot_partitions() == [["202501", *ALL[2:]]]
    table.run("resolve", "--keep", keep)
    table.trim()
    assert table.hot_partitions() == [ALL[2:]]
    if keep == "cold":
        table.sql(f"DELETE FROM {table.plain} WHERE note = '7'")
    table.assert_right()


@slow
@pytest.mark.parametrize(
    ("engine", "step"),
    [
        (f"MergeTree {MONTHLY}", "parts.PartRemover._conclude"),
        ("MergeTree ORDER BY id", "straddling._mutate"),
    ],
)
def test_a_trim_that_was_cut_short_is_not_finished_on_trust(tiering, monkeypatch, engine, step):
    async def stop(*_, **__):
        raise CutShortError

    table = tiering(engine=f"{engine} SETTINGS enable_block_number_column = 0").fill()
    table.move("2025-03-15")
    with monkeypatch.context() as patch, pytest.raises(CutShortError):
        patch.setattr(f"hybridproxy.mover.trim.{step}", stop)
        table.trim()
    file = oldest(table)
    delete(file)
    assert file.name in table.trim(fails=True)
    assert hot_rows(table) == 1200
    table.trim("--export-again")
    assert hot_rows(table) == 470
    table.assert_right()


@pytest.mark.slow
def test_maintain_gives_page_checksums_to_older_files(tiering, monkeypatch):
    write = pq.ParquetWriter

    def without_checksums(*arguments, **options):
        return write(*arguments, **{**options, "write_page_checksum": False})

    table = tiering(cluster="").fill()
    with monkeypatch.context() as patch:
        patch.setattr(writer, "LAYOUT_MARK", "-v2.parquet")
        patch.setattr(pq, "ParquetWriter", without_checksums)
        table.move("2025-02-01")
    table.run("maintain")
    table.assert_right()
    [file] = table.data_files()
    flip(file)
    reply = table.nodes[0].request(f"SELECT sum(cityHash64(*)) FROM {table.view}")
    assert "checksum" in reply.text.lower()


@slow
def test_a_corrupt_file_is_found_though_all_its_rows_are_trimmed(tiering):
    table = tiering(cluster="").fill()
    table.move("2025-02-01")
    table.trim()
    flip(oldest(table))
    assert "310 rows of these files" in table.trim("--export-again", fails=True)


def test_ranges_that_share_a_month_are_read_in_one_pass():
    months = [(1, 1), (1, 1), (1, 3), (2, 2), (4, 4), (5, 5), (6, 6)]
    ranges = [HotRange(str(number), 1, months=each) for number, each in enumerate(months)]
    assert ["".join(one.id for one in each) for each in passes(ranges, 2)] == ["0123", "45", "6"]
