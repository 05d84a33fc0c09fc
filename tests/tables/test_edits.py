"""Saving the file: what is applied, what is held, and what is left alone."""

import pytest

from hybridproxy.clickhouse.lock import BusyError
from hybridproxy.tables.errors import OvertakenError
from hybridproxy.tables.validate.verify import HeldError
from tests.tables.lab import DAYS, WHOLE, save


def copy(lab, table, where):
    lab.sql(f"INSERT INTO {table} SELECT * FROM ({DAYS}) WHERE {where}")


def refused_locks(lab):
    name = "QUERY_WITH_SAME_ID_IS_ALREADY_RUNNING"
    return int(lab.sql(f"SELECT sum(value) FROM system.errors WHERE name = '{name}'"))


@pytest.mark.slow
def test_safe_edits_apply_in_both_directions_under_readers(lab):
    lab.overlapping()
    served = lab.serve(lab.config())
    with lab.readers():
        for value in ("2025-08-01", "2025-06-01", "2025-07-01"):
            revision = served.table.revision
            served.edit(w=value)
            served.publishes(w=value)
            assert served.table.revision != revision


def test_every_way_to_save_is_noticed(lab):
    lab.overlapping()
    served = lab.serve(lab.config())
    text = served.path.read_text()
    served.path.write_text(text.replace("2025-07-01", "2025-07-02"))
    served.publishes(w="2025-07-02")
    # Kubernetes links the file through ..data, and swaps that link.
    for day in ("03", "04"):
        (lab.folder / day).mkdir()
        (lab.folder / day / "file").write_text(text.replace("07-01", f"07-{day}"))
        for link, target in [(lab.folder / "..data", day), (served.path, "..data/file")]:
            (lab.folder / "link").symlink_to(target)
            (lab.folder / "link").replace(link)
        served.publishes(w=f"2025-07-{day}")


@pytest.mark.parametrize(
    ("value", "gainer", "rows", "lacks"),
    [
        ("2025-09-01", "cold", "toMonth(day) = 8", 310),
        pytest.param("2025-04-01", "hot", "toMonth(day) IN (4, 5)", 610, marks=pytest.mark.slow),
    ],
)
def test_an_unsafe_edit_is_held_until_the_rows_are_there(lab, value, gainer, rows, lacks):
    lab.overlapping()
    served = lab.serve(lab.config())
    with lab.readers():
        served.edit(w=value)
        assert f"{served.path}:16: {lab.name}: w cannot move to {value} yet." in served.hold()
        assert f"Segment {gainer} lacks {lacks} rows" in served.hold()
        (watermark,) = served.status.watermarks
        assert (watermark.state, watermark.published, watermark.wished) == (
            "held",
            "2025-07-01",
            value,
        )
        copy(lab, gainer, rows)
        served.publishes(w=value)
    served.until(lambda: not served.status.holds)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("ALTER TABLE cold UPDATE note = 'x' WHERE id = 1900", "lacks 1 row .* other values"),
        ("INSERT INTO cold (day, id) VALUES ('2025-07-10', 1900)", "holds 1 row more than hot"),
        ("DELETE FROM hot WHERE id = 1900", "holds 1 row more than hot"),
        ("INSERT INTO hot (day, id) VALUES ('2025-07-10', 1900)", "lacks 1 row"),
    ],
)
def test_the_content_is_verified_and_not_only_the_count(lab, change, complaint):
    lab.overlapping()
    for table in ("hot", "cold"):
        lab.sql(f"ALTER TABLE {table} ADD COLUMN note Nullable(String)")
    lab.publish(config := lab.config())
    lab.sql(change, mutations_sync="1")
    with pytest.raises(HeldError, match=complaint):
        lab.with_publisher(config, lambda p: p.set_watermark(lab.name, "w", "2025-08-01"))


def test_late_rows_neither_hold_a_safe_edit_nor_are_lost(lab):
    lab.overlapping()
    served = lab.serve(lab.config())
    lab.sql("INSERT INTO hot VALUES ('2025-06-20', 0), ('2025-02-02', 0)")
    served.edit(w="2025-07-15")
    served.publishes(w="2025-07-15")
    assert lab.total() == WHOLE
    served.edit(w="2025-06-15")
    served.publishes(w="2025-06-15")
    assert lab.sql("SELECT count() FROM t") == "3651\n"
    served.edit(w="2025-07-01")
    assert "cold lacks 1 row" in served.hold()


def test_rows_that_expired_from_the_loser_do_not_hold(lab):
    lab.overlapping()
    lab.publish(config := lab.config())
    lab.sql("DELETE FROM hot WHERE day < '2025-07-10'")
    lab.with_publisher(config, lambda p: p.set_watermark(lab.name, "w", "2025-07-20"))
    assert lab.total() == WHOLE


def test_unmerged_rows_equal_their_merged_copy(lab):
    lab.table("hot", "day >= '2025-06-01'", "ReplacingMergeTree")
    lab.table("cold", "day < '2025-08-01'")
    lab.publish(config := lab.config())
    lab.sql("SYSTEM STOP MERGES hot")
    copy(lab, "hot", "day = '2025-07-05'")
    lab.with_publisher(config, lambda p: p.set_watermark(lab.name, "w", "2025-08-01"))
    assert lab.total() == WHOLE


def test_a_broken_file_changes_nothing_and_is_reported(lab):
    lab.overlapping()
    served = lab.serve(lab.config())
    revision, registry = served.table.revision, served.registry
    served.path.write_text("tables: [")
    assert served.path.name in served.until(lambda: registry.reload_error)
    served.entry["segments"][1]["where"] = "day <= {w}"
    served.save()
    served.until(lambda: "overlap" in registry.reload_error)
    assert (registry.reload_failures, registry.ready, served.table.revision) == (2, True, revision)
    served.entry["segments"][1]["where"] = "day < {w}"
    served.save()
    served.until(lambda: not registry.reload_error and not served.status.error)
    assert served.table.revision == revision


@pytest.mark.slow
def test_a_new_source_is_verified_and_gets_a_new_object(lab):
    lab.table("hot", "day >= '2025-06-01'")
    wider = f"SELECT day, toInt64(id) AS id FROM ({DAYS})"
    lab.table("cold", rows=wider)
    lab.table("other", "id > 0", rows=wider)
    served = lab.serve(lab.config())
    before = served.table.segments[1].relation
    with lab.readers():
        served.entry["segments"][1]["source"] = "other"
        served.save()
        assert "the segments cannot change yet.\nSegment cold lacks 1 row" in served.hold()
        copy(lab, "other", "id = 0")
        served.until(lambda: served.table.segments[1].relation != before)
    assert f"{lab.database}.cold " in lab.sql(f"SHOW CREATE {before.sql} FORMAT TSVRaw")


def test_a_restart_with_a_held_file_serves_what_is_published(lab):
    lab.overlapping()
    lab.publish(lab.config())
    served = lab.serve(lab.config(value="2025-10-01"))
    assert "cannot move to 2025-10-01" in served.hold()
    assert (served.table.watermarks, lab.total()) == ({"w": "2025-07-01"}, WHOLE)


def test_a_file_edited_while_the_proxy_was_down_is_applied(lab):
    lab.overlapping()
    lab.publish(lab.config())
    assert lab.serve(lab.config(value="2025-06-10")).table.watermarks == {"w": "2025-06-10"}


@pytest.mark.parametrize("stale", ["2025-07-01", "2025-06-10"])
def test_a_file_that_a_move_has_passed_is_stale(lab, stale):
    lab.overlapping()
    lab.publish(config := lab.config())
    lab.with_publisher(config, lambda p: p.set_watermark(lab.name, "w", "2025-07-20"))
    served = lab.serve(lab.config(value=stale))
    assert served.table.watermarks == {"w": "2025-07-20"}
    assert served.status.watermarks[0].state == "stale"
    served.edit(w="2025-06-20")
    served.publishes(w="2025-06-20")


def test_force_passes_a_hold(lab):
    lab.overlapping()
    lab.publish(lab.config())
    served = lab.serve(lab.config(value="2025-09-01"), force=True)
    assert served.table.watermarks == {"w": "2025-09-01"}
    served.edit(w="2025-10-01")
    assert "cannot move to 2025-10-01" in served.hold()


@pytest.mark.slow
def test_proxies_with_differing_files_do_not_fight(lab):
    lab.overlapping()
    one, other = lab.start(lab.config()), lab.start(lab.config())
    follower = lab.serve(lab.config(), publish=False)
    for served, value in [(one, "2025-07-10"), (other, "2025-06-10")]:
        served.ready().edit(w=value)
        for each in (one, other, follower):
            each.publishes(w=value)
    for each in (one, other, one, other, follower):
        each.reconcile()
    assert {each.table.revision[:2] for each in (one, other, follower)} == {"3-"}
    assert one.status.watermarks[0].state == "stale"


def test_a_held_edit_does_not_undo_a_later_move_past_it(lab):
    lab.overlapping()
    served = lab.serve(config := lab.config())
    served.edit(w="2025-09-01")
    served.hold()

    async def move(publisher):
        await publisher.set_watermark(lab.name, "w", "2025-10-01", verify=False)

    lab.with_publisher(config, move)
    copy(lab, "cold", "toMonth(day) IN (8, 9)")
    served.until(lambda: served.status.watermarks[0].state == "stale")
    served.reconcile()
    assert (served.table.watermarks, served.status.holds) == ({"w": "2025-10-01"}, ())


def test_a_move_is_overtaken_only_by_a_different_change(lab):
    lab.overlapping()
    seen = lab.publish(config := lab.config())

    async def move(publisher):
        for _ in range(2):
            await publisher.set_watermark(lab.name, "w", "2025-07-20", expect=seen)
        with pytest.raises(OvertakenError):
            await publisher.set_watermark(lab.name, "w", "2025-07-25", expect=seen)
        return await publisher.deployment.read(lab.name)

    assert lab.with_publisher(config, move).watermarks["w"].value == "2025-07-20"


def test_keep_hot_is_not_pulled_back_by_the_file(lab):
    lab.table("hot")
    lab.lake(lab.days("day < '2025-08-01'"))
    served = lab.serve(lab.config(None, keep_hot="90 days"))
    served.edit(w="2025-03-01")
    served.until(lambda: "keep_hot" in served.status.watermarks[0].reason)
    served.reconcile()
    assert served.table.watermarks == {"w": "2025-07-01"}


@pytest.mark.parametrize(
    ("operator", "other", "opens_at"), [(">=", "<", "2025-06-01"), (">", "<=", "2025-05-31")]
)
def test_a_first_watermark_past_the_export_is_held_too(lab, operator, other, opens_at):
    lab.overlapping()
    where = f"day {operator} {{w}}", f"day {other} {{w}}"
    served = lab.serve(lab.config(value="2025-10-01", where=where))
    assert (served.table.watermarks, lab.total()) == ({"w": opens_at}, WHOLE)
    assert "cannot move to 2025-10-01" in served.hold()


def test_only_an_edit_back_is_noted_as_a_retreat(lab):
    lab.table("hot")
    lab.lake(lab.days("day < '2025-08-01'"))
    lab.publish(config := lab.config(None))

    async def move(publisher):
        await publisher.set_watermark(lab.name, "w", "2025-08-01")
        return await publisher.set_watermark(lab.name, "w", "2025-02-01")

    retreats = lab.with_publisher(config, move).retreats
    assert [each[1:] for each in retreats] == [("hot", "day >= toDate('2025-02-01')")]


def test_an_edit_waits_for_whoever_holds_the_watermarks(lab):
    lab.overlapping()
    served = lab.serve(config := lab.config())

    async def hold(publisher):
        async with publisher.deployment.lock(lab.name, "watermarks"):
            with pytest.raises(BusyError):
                async with publisher.deployment.lock(lab.name, "watermarks", wait=0):
                    pass
            before, published = refused_locks(lab), {"w": "2025-07-01"}
            served.edit(w="2025-06-01")
            served.until(
                lambda: refused_locks(lab) > before + 1 or served.table.watermarks != published
            )
            assert served.table.watermarks == published

    lab.with_publisher(config, hold)
    served.publishes(w="2025-06-01")


def test_a_table_that_leaves_the_file_is_still_served(lab):
    lab.overlapping()
    config = lab.config()
    served = lab.serve({**config, "tables": {}})
    save(served.path, config)
    served.publishes(w="2025-07-01")
    served.save()
    served.until(lambda: not served.registry.status)
    assert served.name in served.registry.unlisted
    assert lab.total() == WHOLE
