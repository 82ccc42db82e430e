"""A pydantic class in place of a JSON Schema. Known by its method, so pydantic is optional."""

from typing import Any, Protocol


class SchemaClass(Protocol):
    @classmethod
    def model_json_schema(cls) -> dict[str, Any]: ...


def is_schema_class(value: object) -> bool:
    return isinstance(value, type) and hasattr(value, "model_json_schema")


def as_schema(value: Any) -> Any:
    """The JSON Schema of a class. Anything else is left as it is."""
    return value.model_json_schema() if is_schema_class(value) else value
