"""Files as people type and save them mean the same; a bad one is named by line and key."""

import codecs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridproxy.config.load import load, locate
from hybridproxy.errors import HybridError
from tests.config.sample import FILE
from tests.support.proxy import run


@pytest.fixture
def path(tmp_path):
    return tmp_path / "hybrid.yaml"


def loaded(path, data):
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return load(path)


def refusal(path, data):
    with pytest.raises(HybridError) as caught:
        loaded(path, data)
    return str(caught.value).replace(str(path), path.name)


SAME = {
    "bom": codecs.BOM_UTF8 + FILE.encode(),
    "crlf": FILE.replace("\n", "\r\n"),
    "cr": FILE.replace("\n", "\r"),
    "utf-16": FILE.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": codecs.BOM_UTF16_BE + FILE.encode("utf-16-be"),
    "utf-16-unmarked": FILE.encode("utf-16-le"),
    "utf-16-be-unmarked": FILE.encode("utf-16-be"),
    "utf-32": FILE.encode("utf-32"),
    "utf-32-be": codecs.BOM_UTF32_BE + FILE.encode("utf-32-be"),
    "utf-32-unmarked": FILE.encode("utf-32-le"),
    "utf-32-be-unmarked": FILE.encode("utf-32-be"),
    "document-marks": f"---\n{FILE}...\n",
    "no-last-line-end": FILE.rstrip(),
    "trailing-tabs": FILE.replace("\n", " \t\n"),
    "tab-after-colon": FILE.replace("user: ", "user:\t"),
    "tab-before-comment": FILE.replace("  # ops", "\t# ops"),
    "line-of-tabs": FILE.replace("tables:", "\t\t\ntables:"),
    "quoted-date": FILE.replace("2025-07-01", "'2025-07-01'"),
    "quoted-version": FILE.replace("version: 1", 'version: "1"'),
    "empty-section": f"{FILE}cache:\n",
    "merge-key": FILE.replace("  user: proxy", "  <<: {user: proxy, url: overridden}"),
}


@pytest.mark.parametrize("form", SAME)
def test_forms_that_mean_the_same(path, form):
    assert loaded(path, SAME[form]) == loaded(path, FILE)


@pytest.mark.parametrize("typed", ["no", "010", "1.10", "1e3", "12:30", "0x1F", "a$b", "a\tb"])
def test_a_value_is_the_text_typed(path, typed):
    spelled = f"'{typed}'" if "\t" in typed else typed
    config = loaded(path, FILE.replace("s3cret", spelled))
    assert config.upstream.password.get_secret_value() == typed


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("${SECRET}", "a: b\n#${HOME}"),
        ("<${SECRET}>", "<a: b\n#${HOME}>"),
        ("${UNSET_NAME:-spare}", "spare"),
        ("$${SECRET}", "${SECRET}"),
    ],
)
def test_the_environment_fills_values_and_never_becomes_syntax(path, monkeypatch, typed, meant):
    monkeypatch.setenv("SECRET", "a: b\n#${HOME}")
    config = loaded(path, FILE.replace("s3cret", typed))
    assert config.upstream.password.get_secret_value() == meant


FAULTS = [
    ("  user:", "  usr:", "hybrid.yaml:4: upstream.usr: unknown key. Did you mean user?"),
    ("upstream:", "Upstream:", "hybrid.yaml:2: Upstream: unknown key. Did you mean upstream?"),
    ("  password:", "password:", "hybrid.yaml:5: password: unknown key. It belongs under upstream"),
    ("  user: proxy", "  trim_grace: 1m", "hybrid.yaml:4: upstream.trim_grace: unknown key. It be"),
    ("  user:", "  zzz:", "hybrid.yaml:4: upstream.zzz: unknown key. The keys here are: url"),
    ("  user: proxy", "  user: a\n  user: b", "5: upstream.user: this key is already on line 4"),
    ("  user:", "\tuser:", "hybrid.yaml:4: user: not valid YAML"),
    ("  user:", "\tuser:", "Use spaces."),
    ("  password:", "\xa0\xa0password:", "no-break spaces"),
    ("user: proxy", "user:\xa0proxy", "Column 8 holds a no-break"),
    ("version: 1", "```yaml\nversion: 1", "Remove the ``` lines"),
    ("version: 1", "version:\xa01", "hybrid.yaml:1: version: not valid YAML"),
    ("url: http", "url:http", "hybrid.yaml:3: not valid YAML"),
    ("url: http", "url:http", "with a space after the colon"),
    ("  user:", "   user:", "hybrid.yaml:4: user: not valid YAML"),
    ("user: proxy", "user:proxy", "hybrid.yaml:4: not valid YAML"),
    ("user: proxy", "user: 'proxy", "hybrid.yaml:4: user: not valid YAML"),
    ("user: proxy", "user: [proxy]", "hybrid.yaml:4: upstream.user: needs one value"),
    ("user: proxy", "user: pro\x01xy", "hybrid.yaml:4: holds the control character U+0001"),
    ("s3cret", "${UNSET_NAME}", "5: upstream.password: the environment variable UNSET_NAME is not"),
    ("s3cret", "${DB-PASSWORD}", "5: upstream.password: write a variable as ${NAME}"),
    ("version: 1", "version: 2", "hybrid.yaml:1: version: this release reads"),
    ("version: 1\n", "", "hybrid.yaml:1: version: this release reads"),
    ("tables:", "trim_grace: soon\ntables:", "hybrid.yaml:6: trim_grace: write it like 30s"),
    ("tables:", "---\ntables:", "hybrid.yaml:6: not valid YAML"),
    ("2025-07-01", "", "hybrid.yaml:9: tables.db.events.watermarks.hot_from: has no value"),
    ("2025-07-01", "01/07/2025", "hybrid.yaml:9: tables.db.events.watermarks.hot_from: "),
    ("event_date < {hot_from}", "{hot_from} > event_date", "hybrid.yaml:16: where: not valid"),
    ("event_date < {hot_from}", "{hot_from} > event_date", "single quotes"),
    ("        where: event_date < {hot_from}\n", "", "14: tables.db.events.segments[1].where: is"),
]


@pytest.mark.parametrize(("old", "new", "message"), FAULTS)
def test_a_fault_is_named(path, old, new, message):
    assert message in refusal(path, FILE.replace(old, new))


def test_a_misspelt_key_is_reported_once(path):
    assert refusal(path, FILE.replace("segments", "segmnts")) == (
        "hybrid.yaml:10: tables.db.events.segmnts: unknown key. Did you mean segments?"
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "the file is empty"),
        ("# nothing\n---\n", "the file is empty"),
        ("- a\n", "must hold `key: value` lines"),
        (FILE.encode("cp1252"), "hybrid.yaml:9: this line is not UTF-8 text"),
        (codecs.BOM_UTF8 + FILE.encode("cp1252"), "hybrid.yaml:9: this line is not UTF-8 text"),
        ("a: b\nc: d".encode("utf-16")[:-1], "hybrid.yaml:2: this line is not UTF-16"),
        ("a: &a [*a]", "expand without end"),
        ("a: &a {<<: *a}", "expand without end"),
        ("- " * 5000, "nested too deeply"),
        ("#" * 2**21, "larger than 1 MB"),
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "expand without end",
        ),
        (
            "a0: &a0 {x: y}\n"
            + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)),
            "unknown key",
        ),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_what_is_no_configuration_is_refused(path, data, message):
    assert message in refusal(path, data)


@pytest.mark.parametrize(
    "typed",
    ["*hunter2", "'hunter2", "[hunter2]", "{hunter2}", "!hunter2", "&hunter2", "hunter2: x"],
)
def test_a_password_that_yaml_would_misread_is_refused_and_not_repeated(path, typed):
    message = refusal(path, FILE.replace("s3cret", typed))
    assert message.startswith("hybrid.yaml:5: ")
    assert "hunter2" not in message


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(
            st.integers(0, len(FILE)),
            st.integers(0, 12),
            st.text(" \t\r\n:-?[]{}&*!|>'\"%@`#,$\\<1a\0\x85", max_size=4),
        ),
        min_size=1,
        max_size=3,
    )
)
def test_no_damage_gives_a_traceback(tmp_path_factory, edits):
    path, text = tmp_path_factory.getbasetemp() / "damaged.yaml", FILE
    for at, length, typed in edits:
        text = text[:at] + typed + text[at + length :]
    try:
        assert loaded(path, text).version == 1
    except HybridError as error:
        assert str(error).startswith(f"{path}:")


def test_locate_gives_the_key_or_its_nearest_parent(path):
    assert locate(path, "tables") == str(path)
    path.write_text(FILE)
    assert locate(path, "tables", "db.events", "segments", 1, "where") == f"{path}:16"
    assert locate(path, "tables", "db.events", "keep_hot") == f"{path}:7"


@pytest.mark.parametrize("command", [["check"], ["serve"], ["status"], ["trim", "db.events"]])
def test_commands_print_the_fault_alone(path, command):
    path.write_text(FILE.replace("user:", "usr:"))
    result = run(*command, "--config", path)
    assert result.returncode == 1
    assert result.stderr == f"{path}:4: upstream.usr: unknown key. Did you mean user?\n"


def test_a_missing_file_says_how_to_get_one(path):
    with pytest.raises(HybridError, match="hybridproxy init TABLE"):
        load(path)
    with pytest.raises(HybridError, match="Is a directory"):
        load(path.parent)
