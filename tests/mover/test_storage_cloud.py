"""What real catalogs and buckets forbid, forget and let expire."""

import re

import pytest
from click.testing import CliRunner

from hybridproxy.cli import main
from hybridproxy.iceberg import catalog
from hybridproxy.iceberg.table import IcebergTable
from hybridproxy.iceberg.writer import DataFiles
from tests.mover.cloud import serving

pytestmark = pytest.mark.heavy
KEEPS_ONE = {"write.metadata.previous-versions-max": "1"}
DELETES = "write.metadata.delete-after-commit.enabled"


@pytest.fixture(scope="module")
def running_cloud(nodes, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("cloud")) as cloud:
        yield cloud


@pytest.fixture
def cloud(running_cloud):
    yield running_cloud
    running_cloud.released.set()
    running_cloud.reset()


@pytest.fixture
def table(cloud, tiering):
    return tiering(cluster="", catalog=cloud.catalog("rest")).fill()


def check(table):
    return CliRunner().invoke(main, ["check", "--config", str(table.path)])


def test_glue_takes_columns_whose_types_are_too_long_for_a_comment(cloud, tiering):
    enum = f"Enum16({', '.join(f'{str(n)!r} = {n}' for n in range(100))})"
    columns = f"day Date, id UInt64, e {enum}, e__exact {enum}, v Variant({enum}, UInt64)"
    table = tiering(cluster="", columns=columns, catalog=cloud.catalog("glue"))
    table.fill("SELECT toDate('2025-01-01') + number, number, number, 99, number FROM numbers(90)")
    table.move("2025-01-20")
    table.alter(f"ADD COLUMN later Array({enum}) DEFAULT [e]")
    table.move("2025-02-01")
    table.trim()
    table.assert_right()
    assert table.iceberg().scan().count() == 31


@pytest.mark.parametrize(
    ("kind", "right"), [("glue", "list"), ("rest", "list"), ("rest", "delete")]
)
def test_keys_that_cannot_list_or_delete_are_refused_before_any_export(cloud, tiering, kind, right):
    table = tiering(cluster="", catalog=cloud.catalog(kind)).fill()
    cloud.denied = {right}
    said = table.move("2025-02-01", fails=True)
    assert "s3:DeleteObject and s3:ListBucket" in said
    assert "s3cret" not in said
    assert kind == "glue" or not table.iceberg().snapshots()
    table.table_keys = {"keep_hot": "30 days"}
    checked = check(table.with_files())
    assert checked.exit_code == 1
    assert "s3:DeleteObject and s3:ListBucket" in checked.output
    table.assert_right()


def test_a_view_outlasts_others_commits_to_a_catalog_that_deletes_old_metadata(table):
    table.move("2025-02-01")
    table.trim()
    lake = table.iceberg()
    for number in range(3):
        lake.transaction().set_properties({**KEEPS_ONE, "n": str(number)}).commit_transaction()
    table.sql("SYSTEM DROP ICEBERG METADATA CACHE")
    table.assert_right()
    assert DELETES not in check(table).output
    lake.transaction().remove_properties(DELETES).commit_transaction()
    assert f"{DELETES} to false" in check(table).output


@pytest.mark.parametrize(
    ("owner", "step", "expires_at"), [(DataFiles, "_close", None), (IcebergTable, "stage", 1)]
)
def test_vended_keys_that_expire_within_a_batch_are_renewed(
    cloud, table, monkeypatch, owner, step, expires_at
):
    cloud.vends, cloud.expires_at, original = True, expires_at, getattr(owner, step)

    def with_expired_keys(*arguments):
        cloud.token += 1
        return original(*arguments)

    monkeypatch.setattr(owner, step, with_expired_keys)
    table.move("2025-02-01")
    assert cloud.token
    assert table.iceberg().scan().count() == 310
    table.assert_right()


@pytest.mark.parametrize("stalled", ["commit", "upload"])
def test_a_call_that_is_never_answered_ends_the_move(cloud, tiering, monkeypatch, stalled):
    def stalls(request):
        if stalled == "upload":
            return request.path.endswith(".avro") and request.method != "HEAD"
        return request.method == "POST" and request.path.endswith(f"/tables/{table.stem}")

    # A catalog is opened anew only if its entry differs.
    table = tiering(cluster="", catalog={**cloud.catalog("rest"), "stalled": stalled}).fill()
    with monkeypatch.context() as patch:
        cloud.stalls = stalls
        if stalled == "upload":
            patch.setitem(catalog.STORAGE_DEADLINES, "s3.request-timeout", "1")
        else:
            patch.setattr(catalog, "CALL_SECONDS", 3)
        said = table.move("2025-02-01", fails=True)
    assert re.search("no answer in|Timeout was reached", said), said
    cloud.stalls = lambda request: False
    table.catalog = cloud.catalog("rest")
    table.with_files().move("2025-02-01")
    table.assert_right()
