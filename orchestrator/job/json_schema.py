"""The JSON Schema of a job file, for editors. It is made from the models, and widened to the short forms of a file."""

import json
import re
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from orchestrator.job.schema import Job

TITLE = "A job of orchestrator"
_EXPONENT = r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"  # YAML 1.1 reads 1e-4 as text
_LINK = re.compile(r"\[([^][]+)\]\([\w./#-]+\)")


def _any_of(*schemas: JsonSchemaValue) -> JsonSchemaValue:
    choices = [choice for one in schemas for choice in (one["anyOf"] if one.keys() == {"anyOf"} else [one])]
    return {"anyOf": [one for at, one in enumerate(choices) if one not in choices[:at]]}


class _AsWritten(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def float_schema(self, schema: Any) -> JsonSchemaValue:
        return super().float_schema(schema) | {"type": ["number", "string"], "pattern": _EXPONENT}

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        return super().str_schema(schema) | {"type": ["string", "number"]}  # a job file's 007 is text where that fits

    def tuple_schema(self, schema: Any) -> JsonSchemaValue:
        pair = super().tuple_schema(schema)
        pair["items"] = pair.pop("prefixItems")  # as draft 7 has it, which all editors read
        return pair

    def tagged_union_schema(self, schema: Any) -> JsonSchemaValue:
        return _any_of(*map(self.generate_inner, schema["choices"].values()))

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        """What a validator makes of a short form tells which it takes."""
        whole, convert = super().function_before_schema(schema), schema["function"]["function"]
        with suppress(TypeError, ValueError):
            if convert("a") == ["a"]:
                return _any_of(whole, whole["items"])
            if convert("a") == {"path": "a"}:
                return _any_of({"type": "string", "minLength": 1}, whole)
            if convert([8, 8]) == "8x8":
                return _any_of(whole, {"type": "array", "items": {"type": "integer"}, "minItems": 1, "maxItems": 2})
        return whole

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        """An empty value restores the default."""
        either, default = _any_of(self.generate_inner(schema["schema"]), {"type": "null"}), schema.get("default")
        return either if default is None or isinstance(default, BaseModel) else either | {"default": default}


def json_schema() -> str:
    schema = Job.model_json_schema(schema_generator=_AsWritten)
    definitions = schema.pop("$defs")
    for section in (schema, *definitions.values()):
        for one in section.get("properties", {}).values():
            if "description" in one:
                one["description"] = _LINK.sub(r"\1", " ".join(one["description"].split()))
    # A key may also stand at the top with its dots, as in `train.steps: 5`.
    dotted = {f"^{re.escape(key)}$": {"$ref": pointer} for key, pointer in _dotted(Job, "")}
    required = []
    for key in schema.pop("required"):  # its path is in the section, or at the top
        inside = {"required": definitions[schema["properties"][key]["$ref"].rpartition("/")[2]].pop("required")}
        required.append({"anyOf": [{"required": [key], "properties": {key: inside}}, {"required": [f"{key}.path"]}]})
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": TITLE, "description": "A fine-tuning job."}
    schema |= head | {"allOf": required, "patternProperties": dotted, "$defs": definitions}
    return json.dumps(head | schema, indent=2) + "\n"


def _dotted(section: type[BaseModel], prefix: str) -> list[tuple[str, str]]:
    """Each key below the top, and where the schema describes it."""
    found = []
    for name, field in section.model_fields.items():
        found += [(prefix + name, f"#/$defs/{section.__name__}/properties/{name}")] if prefix else []
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            found += _dotted(field.annotation, f"{prefix}{name}.")
    return found
