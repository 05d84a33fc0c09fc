"""A move changes one value in the operator's file, and nothing else."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from hybridproxy.config.document import Document
from hybridproxy.config.edit import add_entries, set_watermark
from hybridproxy.errors import HybridError
from tests.config.sample import FILE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("quote", ["", "'", '"'])
def test_every_other_byte_stays(tmp_path, encoding, line_end, quote):
    def saved(day):
        text = "# 🧊\n" + FILE.replace("2025-07-01", f"{quote}{day}{quote}")
        return text.replace("\n", line_end).encode(encoding)

    path = tmp_path / "hybrid.yaml"
    path.write_bytes(saved("2025/7/1"))
    set_watermark(path, "db.events", "hot_from", "2025-09-01")
    assert path.read_bytes() == saved("2025-09-01")


@pytest.mark.parametrize("value", ["a: b", "it's", "x #y", "null", "", "a\nb", "[a", "1 ", "a, b"])
@pytest.mark.parametrize("form", ["\n      w: old", "\n      w: 'old'", " {w: old}"])
def test_any_text_reads_back(tmp_path, value, form):
    path = tmp_path / "hybrid.yaml"
    path.write_text(f"tables:\n  t:\n    watermarks:{form}\n")
    set_watermark(path, "t", "w", value)
    assert Document.read(path).values() == {"tables": {"t": {"watermarks": {"w": value}}}}


def test_the_link_and_the_mode_stay(tmp_path):
    real, link = tmp_path / "real.yaml", tmp_path / "link.yaml"
    real.write_text(FILE)
    real.chmod(0o640)
    link.symlink_to(real)
    set_watermark(link, "db.events", "hot_from", "2025-09-01")
    assert link.is_symlink()
    assert real.read_text() == FILE.replace("2025-07-01", "2025-09-01")
    assert real.stat().st_mode & 0o777 == 0o640
    assert sorted(tmp_path.iterdir()) == [link, real]


@pytest.mark.parametrize(
    ("table", "message"),
    [("a", "anchor"), ("b", "alias"), ("c", "the environment"), ("d", "not in the file")],
)
def test_a_value_that_is_not_its_own_is_left_alone(tmp_path, table, message):
    text = (
        "tables:\n  a: {watermarks: {w: &day 1}}\n  b: {watermarks: {w: *day}}\n"
        "  c: {watermarks: {w: '${DAY}'}}\n"
    )
    path = tmp_path / "hybrid.yaml"
    path.write_text(text)
    with pytest.raises(HybridError, match=f"{message}.*Set it to 2 yourself"):
        set_watermark(path, table, "w", "2")
    assert path.read_text() == text


def test_movers_of_different_tables_lose_no_edit(tmp_path):
    def text(value):
        return "tables:\n" + "".join(f"  t{n}: {{watermarks: {{w: {value}}}}}\n" for n in range(12))

    path = tmp_path / "hybrid.yaml"
    path.write_text(text(1))
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda n: set_watermark(path, f"t{n}", "w", "2"), range(12)))
    assert path.read_text() == text(2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_entry_is_added_only_if_the_file_stays_valid(tmp_path, encoding):
    path = tmp_path / "hybrid.yaml"
    path.write_bytes("version: 1\r\n".encode(encoding))
    add_entries(path, {"upstream": "user: é\n"})
    with pytest.raises(HybridError, match="cannot be added to"):
        add_entries(path, {"upstream": "user: again\n"})
    assert path.read_bytes() == "version: 1\r\nupstream:\r\n  user: é\r\n".encode(encoding)
