"""The file's JSON Schema, for editors. `make schema` saves it as config/hybrid.schema.json."""

from __future__ import annotations

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from hybridproxy.config.schema import Config

_FROM_THE_ENVIRONMENT = {"type": "string", "pattern": r"\$\{"}


class _AsEditorsReadYaml(GenerateJsonSchema):
    """The loader reads every value as text, but an editor takes a bare 1234 for a number."""

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        made = super().generate_inner(schema)
        if made.get("type") == "string":
            return made | {"type": ["string", "number", "boolean"]}
        return made

    def int_schema(self, schema: Any) -> JsonSchemaValue:
        return {"anyOf": [super().int_schema(schema), _FROM_THE_ENVIRONMENT]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> str:
    schema = Config.model_json_schema(schema_generator=_AsEditorsReadYaml)
    head = {"$schema": _AsEditorsReadYaml.schema_dialect}
    return json.dumps(head | schema | {"title": "hybridproxy configuration"}, indent=2)


if __name__ == "__main__":
    print(json_schema())
