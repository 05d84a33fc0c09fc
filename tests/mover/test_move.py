import json

import pyarrow as pa
import pytest
from pyiceberg.transforms import BucketTransform, DayTransform

from hybridproxy.embedded.node import wait_until
from hybridproxy.iceberg import schema
from tests.support.proxy import proxy, run

ALL = ["202501", "202502", "202503", "202504"]


def status(table):
    result = run("status", "--json", "--config", table.path)
    assert result.returncode == 0, result.stderr
    return json.dumps(json.loads(result.stdout))


def test_a_move_creates_exports_publishes_and_updates_the_file(table):
    table.path.write_text(table.path.read_text().replace("2025-01-01'", "2025-01-01'  # mine"))
    assert "730 rows exported" in table.move("2025/3/15")
    table.assert_right()
    assert "2025-03-15'  # mine" in table.path.read_text()
    iceberg = table.iceberg()
    assert iceberg.scan().count() == 730
    assert [str(field.transform) for field in iceberg.spec().fields] == ["month"]
    sorted_by = [
        iceberg.schema().find_column_name(f.source_id) for f in iceberg.sort_order().fields
    ]
    assert sorted_by == ["day", "id"]
    for task in iceberg.scan().plan_files():
        assert task.file.lower_bounds and task.file.upper_bounds
    assert sorted(table.stored_files()) == sorted(table.data_files())
    assert len(table.data_files()) == 3


@pytest.mark.slow
def test_a_move_that_has_nothing_to_do_commits_nothing(table):
    table.move("2025-02-10")
    before = table.iceberg().metadata_location
    assert "stays at 2025-02-10. 0 rows" in table.move("2025-02-10")
    assert table.iceberg().metadata_location == before


def test_a_dry_run_changes_nothing(table):
    text = table.path.read_text()
    assert "would export 590 rows" in table.move("2025-03-01", "--dry-run")
    assert table.sql(f"EXISTS {table.name}") == "0\n"
    assert not table.open_catalog().table_exists(f"lake.{table.stem}")
    assert table.path.read_text() == text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("hot_from", "2025-02-31"), "2025-02-31"),
        (("hot_from", "soon'); DROP"), "is not a Date"),
        (("cold_from", "2025-02-01"), "not one of its watermarks"),
    ],
)
def test_bad_arguments_are_named(table, words, message):
    assert message in table.run("move", *words, fails=True)
    assert not table.stored_files()


@pytest.mark.slow
def test_a_move_releases_an_edit_that_a_proxy_holds(table):
    with proxy(table.config(), table.folder) as hybrid:
        table.path = hybrid.config
        table.path.write_text(table.path.read_text().replace("2025-01-01", "2025-03-01"))
        wait_until(lambda: "cannot move" in hybrid.log.read_text(), "the hold")
        assert "590 rows exported" in table.move("2025-03-01")
        table.assert_right()


@pytest.mark.slow
def test_back_and_forth_exports_no_row_twice(table):
    table.move("2025-03-15")
    table.move("2025-02-10")
    table.assert_right()
    assert "170 rows exported" in table.move("2025-04-01")
    table.assert_right()


@pytest.mark.slow
def test_rows_changed_while_they_were_hot_again_replace_their_stale_copies(table):
    table.move("2025-04-01")
    table.move("2025-02-10")
    table.alter("DELETE WHERE day >= '2025-02-20' AND id % 7 = 0")
    table.alter("UPDATE note = 'new' WHERE day = '2025-03-03'")
    table.move("2025-03-20")
    table.assert_right()
    table.trim()
    table.assert_right()


@pytest.mark.slow
def test_a_move_back_takes_rows_that_were_put_back_by_hand(table):
    table.move("2025-03-01")
    table.trim()
    table.sql(f"ALTER TABLE {table.local} ATTACH PARTITION 202502 FROM {table.plain}")
    table.move("2025-02-01")
    table.assert_right()
    assert table.move("2025-03-01").endswith(" 0 rows exported.\n")
    table.move("2025-03-01")
    table.assert_right()
    table.trim()
    assert table.hot_partitions() == [ALL[2:]] * 2


@pytest.mark.slow
def test_rows_that_a_forced_move_passes_are_late_rows(table):
    table.move("2025-02-01")
    table.move("2025-03-01", "--force")
    table.assert_right()
    assert "280 late rows" in table.move("2025-03-01")
    table.assert_right()


@pytest.mark.slow
def test_rows_that_only_iceberg_has_are_not_deleted_after_a_forced_move_back(table):
    table.move("2025-03-01")
    table.trim()
    table.move("2025-02-01", "--force")
    table.insert("('2025-02-02', 5000, 'late')")
    assert "--force" in table.move("2025-03-01", fails=True)
    assert table.iceberg().scan().count() == 590


def test_values_that_read_back_wrongly_are_never_committed(table, monkeypatch):
    table.move("2025-02-01")
    encode = schema.encode
    monkeypatch.setattr(
        schema, "encode", lambda sql, *rest: encode(sql.replace("`id`", "id + 1"), *rest)
    )
    assert "Column id of" in table.move("2025-03-01", fails=True)
    assert table.iceberg().scan().count() == 310
    assert sorted(table.stored_files()) == sorted(table.data_files())
    table.assert_right()


@pytest.mark.slow
def test_another_writers_table_keeps_its_encodings_and_its_overlap(tiering):
    table = tiering(
        columns="day Date, id UInt64, kind Enum8('a' = 1, 'b' = 2), at DateTime, ip IPv4, key UUID"
    ).fill(
        "SELECT toDate('2025-01-01') + intDiv(number, 10), bitNot(number), 1 + number % 2, "
        "1735689600 + number, toUInt32(4000000000 + number), reinterpretAsUUID(sipHash128(number)) "
        "FROM numbers(1200)"
    )
    reply = table.nodes[0].request(
        "SELECT toDate32(day) AS day, toInt64(id) AS id, toInt32(kind) AS kind, "
        "toDateTime64(at, 6, 'UTC') AS at, toInt64(toUInt32(ip)) AS ip, "
        "UUIDStringToNum(toString(key)) AS key "
        f"FROM (FROM {table.plain} SELECT * WHERE day < '2025-02-10') FORMAT ArrowStream"
    )
    rows = pa.ipc.open_stream(reply.body).read_all()
    rows = rows.set_column(5, "key", rows["key"].cast(pa.uuid()))
    table.open_catalog().create_namespace_if_not_exists("lake")
    foreign = table.open_catalog().create_table(f"lake.{table.stem}", rows.schema)
    foreign.append(rows)
    with foreign.update_spec() as spec:
        spec.add_field("at", DayTransform())
        spec.add_field("id", BucketTransform(3))
    assert "330 rows exported" in table.move("2025-03-15")
    table.assert_right()
    table.trim()
    table.assert_right()
    assert table.hot_partitions() == [ALL[2:]] * 2
    assert table.iceberg().scan(row_filter="id = -701").count() == 1


@pytest.mark.slow
def test_a_commit_by_another_writer_in_mid_move_is_kept(table, monkeypatch):
    table.move("2025-02-01")
    catalog = type(table.open_catalog())
    commit = catalog.commit_table

    def intrude(self, target, requirements, updates):
        if any(update.action == "add-snapshot" for update in updates):
            monkeypatch.undo()
            other = table.iceberg()
            row = other.scan(limit=1).to_arrow()
            other.append(row)
            table.sql(
                f"INSERT INTO {table.plain} SELECT * FROM {table.plain} WHERE id = {row['id'][0]}"
            )
        return commit(self, target, requirements, updates)

    monkeypatch.setattr(catalog, "commit_table", intrude)
    table.move("2025-03-01")
    assert table.iceberg().scan().count() == 591
    table.assert_right()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "values", "partition", "start", "target"),
    [
        (
            "k DateTime",
            "1735689600 + number * 7200",
            "toDate(k)",
            "2025-01-01",
            "2025-01-20 07:00:00",
        ),
        (
            "k DateTime64(9)",
            "1735689600.5 + number * 9000",
            "toYYYYMM(k)",
            "2025-01-01",
            "2025-02-02",
        ),
        ("k Int64", "toInt64(number) - 200", "intDiv(k + 200, 50)", "-200", "-20"),
        ("k String", "char(97 + number % 26)", "k", "a", "m"),
        (
            "k Date",
            "toDate('2025-01-01') + number",
            "(toYear(k), id % 2)",
            "2025-01-01",
            "2026-01-05",
        ),
    ],
)
def test_other_watermarks_and_partition_keys(tiering, column, values, partition, start, target):
    table = tiering(
        columns=f"{column}, id UInt64",
        engine=f"MergeTree PARTITION BY {partition} ORDER BY id",
        key="k",
        start=start,
        cluster="",
    ).fill(f"SELECT {values}, number FROM numbers(400)")
    table.move(target)
    table.trim()
    table.assert_right()
    assert int(table.sql(f"SELECT count() FROM {table.local}")) < 400
    assert table.move(target).endswith(" 0 rows exported.\n")


@pytest.mark.slow
def test_a_table_with_no_partitions_is_trimmed(tiering):
    table = tiering(engine="MergeTree ORDER BY tuple()").fill()
    table.move("2025-04-01")
    assert len(table.data_files()) == 3
    assert "freed 1 partitions: 900 rows" in table.trim()
    assert table.sql(f"SELECT min(day) FROM {table.hot}") == "2025-04-01\n"
    table.assert_right()


@pytest.mark.slow
def test_files_roll_over_at_the_target_size(tiering):
    table = tiering(cluster="").fill()
    table.move("2025-02-01")
    with table.iceberg().transaction() as transaction:
        transaction.set_properties({"write.target-file-size-bytes": "100000"})
    table.fill("SELECT '2025-02-02', number, '' FROM numbers(600000)")
    table.move("2025-03-01")
    assert len(table.data_files()) == 6
    table.assert_right("count(), sum(id)")


@pytest.mark.slow
def test_status_shows_late_rows_and_the_last_move(table):
    table.move("2025-03-15")
    table.insert("('2025-01-05', 40, '40'), ('2025-03-02', 1, 'late'), ('2025-03-20', 2, 'hot')")
    shown = status(table)
    assert '"late_rows": 2' in shown
    assert '"value": "2025-03-15", "rows": 730' in shown
