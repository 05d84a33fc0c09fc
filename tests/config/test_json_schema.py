"""What editors and the manual say of the keys is what the loader does."""

import json
import re

import jsonschema
import pytest
from ruamel.yaml import YAML

from hybridproxy.config.json_schema import json_schema
from tests.config.sample import FILE
from tests.support.programs import ROOT

SCHEMA = json.loads(json_schema())
KEYS = [item for part in (SCHEMA, *SCHEMA["$defs"].values()) for item in part["properties"].items()]
SHIPPED = [*sorted(ROOT.glob("config/*.yaml")), *sorted(ROOT.glob("deploy/**/hybrid.yaml"))]


def faults(text):
    # Editors read YAML 1.2, where a date is a string.
    document = json.loads(json.dumps(YAML(typ="safe").load(text), default=str))
    return [e.json_path for e in jsonschema.Draft202012Validator(SCHEMA).iter_errors(document)]


def test_the_saved_schema_is_current():
    saved = json.loads((ROOT / "config/hybrid.schema.json").read_text())
    assert saved == SCHEMA, "run `make schema`"


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: str(path.relative_to(ROOT)))
def test_every_shipped_file_fits(path):
    assert faults(path.read_text()) == []


def test_bare_numbers_and_variables_fit():
    text = FILE.replace("s3cret", "1234").replace("2025-07-01", "16")
    assert faults(f"{text}workers: ${{CORES}}\ntrim_grace: 600\ncache: {{max_size: 1GB}}") == []


def test_a_wrong_key_or_value_is_marked():
    assert faults(FILE.replace("user:", "usr:")) == ["$.upstream"]
    assert faults(f"{FILE}workers: many") == ["$.workers"]


def test_every_key_is_described_in_the_schema_and_the_manual():
    assert [key for key, entry in KEYS if not entry.get("description")] == []
    manual = (ROOT / "docs/configuration.md").read_text()
    assert [key for key, _ in KEYS if not re.search(rf"[`.]{key}[`.[]", manual)] == []
