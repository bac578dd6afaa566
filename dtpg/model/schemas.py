"""Builds the validator of an annotation: pydantic's, changed to read what `encoding` writes."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

import msgspec
from pydantic import TypeAdapter
from pydantic_core import CoreConfig, SchemaValidator, ValidationError, core_schema

from dtpg.model import annotations, encoding, records, unions
from dtpg.model.core_schemas import (
    CLASSES,
    Schema,
    is_base_model,
    is_pydantic_class,
    stand_in,
    with_parts,
)
from dtpg.model.errors import PayloadError

_STRICT = CoreConfig(**encoding.CONFIG, strict=True)
_MAPPINGS = ("dict", "ordered-dict", "counter")
_PLAIN_KEYS = ("any", "str", "int", "float", "uuid", "date", "datetime", "bytes", "decimal")
_OWN_CODE = ("post_init", "custom_init", "serialization_exclude", "serialization_exclude_if")
_TEXT_CHANGES = ("strip_whitespace", "to_lower", "to_upper")

_cs: Any = core_schema  # its typed dictionaries cannot be edited as `Schema` is


class Reader:
    """An annotation's validator, and what could make a value arrive changed under it."""

    def __init__(self, annotation: Any) -> None:
        self.classes: set[type] = set()
        """The records that it names."""
        self.runs_own_code = False
        """A validator or the like may change a value, or a field is not written."""
        self.has_alike_members = False
        self.has_any = False
        self.has_float = False
        self.has_special_collection = False
        self._changes = 0
        """How many parts so far are read otherwise than pydantic would."""
        self._unchanged: set[str] = set()
        self._originals: dict[str, Schema] = {}
        self._definitions: dict[str, Schema] = {}
        try:
            schema = self._convert(self._generate(annotation), _STRICT)
            self.validate = self._build(schema, _STRICT).validate_json
        except Exception as error:
            reason = str(error).partition("\n")[0].partition(". ")[0]
            raise PayloadError(
                f"A payload cannot be decoded as {annotations.type_name(annotation)}: {reason}. "
                "Use a dataclass, a pydantic model, a TypedDict or plain data."
            ) from None

    def _generate(self, annotation: Any) -> Schema:
        schema: Any = TypeAdapter(annotations.marked(annotation)).core_schema
        if schema["type"] != "definitions":
            return dict(schema)
        self._originals |= {found["ref"]: found for found in schema["definitions"]}
        return dict(schema["schema"])

    def _build(self, schema: Schema, config: CoreConfig) -> SchemaValidator:
        definitions = list(self._definitions.values())
        return SchemaValidator(_cs.definitions_schema(schema, definitions), config)

    def _part(self, schema: Schema, config: CoreConfig) -> unions.Validate:
        """Return a validator of one part, built on first use, when every definition is known."""
        build = functools.cache(lambda: self._build(schema, config))
        return lambda text: build().validate_json(text)

    def _convert(self, schema: Schema, config: CoreConfig) -> Schema:
        kind = schema.get("type")
        if kind == "definitions":
            self._originals |= {found["ref"]: found for found in schema["definitions"]}
            return self._convert(schema["schema"], config)
        if kind == "definition-ref":
            self._define(schema["schema_ref"], config)
        if (replaced := self._replacement(schema, config)) is not None:
            self._changes += 1
            return replaced
        changes = self._changes
        self._note(schema)
        if is_pydantic_class(schema):
            # It keeps its own strictness, which its validators were written for.
            config = {**schema.get("config", {}), **encoding.CONFIG}
        elif kind in CLASSES:
            inherited = {"strict": True} if config.get("strict") else {}
            config = {**schema.get("config", {}), **encoding.CONFIG, **inherited}  # type: ignore[typeddict-item]
        unwritten = {
            key: part for key, part in schema.items() if key not in ("serialization", "ref")
        }
        copy = with_parts(unwritten, lambda part: self._convert(part, config))
        if kind in CLASSES:
            copy["config"] = {**config, "validate_by_alias": True, "loc_by_alias": False}
        if is_pydantic_class(schema) and self._changes > changes:  # or else its own is quicker
            copy["cls"] = stand_in(schema["cls"])
        if kind in ("model-fields", "dataclass-args", "typed-dict"):
            _accept_written_keys(copy["fields"], by_alias=bool(config.get("serialize_by_alias")))
        elif kind == "dataclass-field" and schema["schema"]["type"] == "default":
            copy["init"] = True  # or a field that __init__ does not take would get its default
        elif kind == "generator":  # it could be read only once
            copy["type"] = "list"
        elif (
            kind in _MAPPINGS
            and copy.get("keys_schema", {"type": "any"})["type"] not in _PLAIN_KEYS
        ):
            self._changes += 1
            # As keys, 1 and "1" are the same.
            self.has_alike_members |= schema["keys_schema"]["type"] in (
                "union",
                "nullable",
                "literal",
            )
            copy["keys_schema"] = _key_schema(self._part(copy["keys_schema"], config))
        elif kind == "union":
            return self._union(schema, copy, config)
        elif kind == "tagged-union":
            return self._tagged_union(copy, config)
        return copy

    def _define(self, ref: str, config: CoreConfig) -> None:
        if ref not in self._definitions:
            self._definitions[ref] = {}  # it may refer to itself
            changes = self._changes
            self._definitions[ref] = {**self._convert(self._originals[ref], config), "ref": ref}
            if self._changes == changes:
                self._unchanged.add(ref)
        self._changes += ref not in self._unchanged

    def _note(self, schema: Schema) -> None:
        kind = schema.get("type")
        self._changes += kind in ("bytes", "dataclass", "typed-dict", "generator")
        self._changes += "validation_alias" in schema or "serialization_alias" in schema
        serialization = schema.get("serialization", {})
        functions = schema.get("function"), serialization.get("function")
        self.runs_own_code |= serialization.get("type") == "any"
        self.runs_own_code |= any(map(schema.get, _OWN_CODE)) or any(map(_is_users, functions))
        self.runs_own_code |= any(
            schema.get(name) or schema.get("config", {}).get(f"str_{name}")
            for name in _TEXT_CHANGES
        )
        self.has_any |= kind == "any" or (kind in _MAPPINGS and "keys_schema" not in schema)
        self.has_any |= kind in ("list", "set", "frozenset") and "items_schema" not in schema
        self.has_any |= schema.get("config", {}).get("extra_fields_behavior") == "allow"
        self.has_float |= kind == "float"
        self.has_special_collection |= kind in ("deque", "ordered-dict")
        if kind in ("model", "dataclass"):
            self.classes.add(schema["cls"])

    def _replacement(self, schema: Schema, config: CoreConfig) -> Schema | None:
        """Return a schema of dtpg's own, where pydantic's would not read what was written."""
        match schema:
            case {"type": "is-instance", "metadata": {annotations.MARK: annotation}}:
                return self._class(annotation, config)
            case {"type": "is-instance", "cls": cls} if annotations.is_unknown_to_pydantic(cls):
                return self._class(cls, config)
            case {"type": "dataclass", "cls": cls} if (
                annotations.is_misread(cls)
                and not is_pydantic_class(schema)
                and not getattr(cls, "__parameters__", ())
            ):
                self.runs_own_code = True  # inside a model it is also written by pydantic
                return self._class(cls, config)
            case _ if is_base_model(schema):
                return dict(_cs.no_info_plain_validator_function(_refuse_base_model))
            case {"type": "enum", "members": members} if not _are_plain(m.value for m in members):
                return _one_of(members)
            case {"type": "literal", "expected": expected} if not _are_plain(expected):
                return _one_of(expected)
            case {"type": "lax-or-strict", "lax_schema": {"schema": {"type": "dict" | "list"}}}:
                return self._collection(schema["lax_schema"], config)
            case {"type": "lax-or-strict"} if schema["lax_schema"]["type"] == "union":
                return {key: part for key, part in schema.items() if key != "ref"}  # a path
        return None

    def _collection(self, schema: Schema, config: CoreConfig) -> Schema:
        """Build a defaultdict or its like last: as Python objects, its items would be refused."""
        self.has_special_collection = True
        if schema["type"] != "function-wrap":
            return self._convert(schema, config)
        make = schema["function"]["function"]
        return _after(
            lambda items: make(items, lambda same: same), self._convert(schema["schema"], config)
        )

    def _union(self, original: Schema, union: Schema, config: CoreConfig) -> Schema:
        if unions.are_told_apart(_members(original), self._originals):
            return union
        self.has_alike_members = True
        self._changes += 1
        choose = unions.chooser(
            [self._part(member, config) for member in _members(union)],
            self._part(union, config),
            in_order=union.get("mode") == "left_to_right",
        )
        return dict(_cs.no_info_plain_validator_function(choose))

    def _tagged_union(self, union: Schema, config: CoreConfig) -> Schema:
        members = union["choices"]
        if not callable(union["discriminator"]):
            by_value = {tag.value: one for tag, one in members.items() if isinstance(tag, Enum)}
            self._changes += not by_value.keys() <= members.keys()
            return {**union, "choices": members | by_value}
        # The function sees JSON, where it may lack what it tells the objects apart by.
        self.has_alike_members = True
        self._changes += 1
        others = [self._part(member, config) for member in members.values()]
        choose = unions.noting_others(self._part(union, config), others)
        return dict(_cs.no_info_plain_validator_function(choose))

    def _class(self, annotation: Any, config: CoreConfig) -> Schema:
        ref = f"{id(annotations.class_of(annotation))}:{annotation!r}"
        if ref not in self._definitions:
            self._definitions[ref] = {}  # it may refer to itself
            self._definitions[ref] = {**self._class_schema(annotation, config), "ref": ref}
        return dict(_cs.definition_reference_schema(ref))

    def _class_schema(self, annotation: Any, config: CoreConfig) -> Schema:
        cls = annotations.class_of(annotation)
        if (base := annotations.builtin_base(annotation)) is not None:
            self.runs_own_code = True
            return _after(cls, self._convert(self._generate(base), config))
        if records.field_names(cls) is not None:
            self.classes.add(cls)
        if issubclass(cls, msgspec.Struct):
            self.runs_own_code = self.has_any = True  # its fields are msgspec's business
            return _struct_schema(annotation)
        types = annotations.field_types(annotation)
        fields = {
            name: self._convert(self._generate(types.get(name, Any)), config)
            for name in records.field_names(cls) or types
        }
        if annotations.is_named_tuple(cls):
            return _after(lambda items: cls(*items), _cs.tuple_schema(list(fields.values())))
        is_record = records.field_names(cls) is not None
        optional = _with_defaults(cls) if is_record else annotations.optional_keys(cls)
        declared = {} if is_record else getattr(cls, "__pydantic_config__", {})
        self.has_any |= declared.get("extra") == "allow"
        arguments: Schema = _cs.typed_dict_schema(
            {
                name: _cs.typed_dict_field(schema, required=name not in optional)
                for name, schema in fields.items()
            },
            extra_behavior=declared.get("extra"),
            config={**encoding.CONFIG, "strict": bool(config.get("strict"))},
        )
        if not is_record:
            return arguments
        self.runs_own_code |= hasattr(cls, "__attrs_attrs__") or hasattr(cls, "__post_init__")
        return _after(_constructor(cls), arguments)


def _after(function: Callable[[Any], Any], schema: Schema) -> Schema:
    return dict(_cs.no_info_after_validator_function(function, schema))


def _refuse_base_model(_data: object) -> None:
    raise ValueError("BaseModel has no fields. Annotate it with the models that it can be")


def _members(union: Schema) -> list[Schema]:
    return [choice[0] if isinstance(choice, tuple) else choice for choice in union["choices"]]


def _is_users(function: Any) -> bool:
    """Whether it is a validator or a serializer that pydantic did not put there itself."""
    function = function["function"] if isinstance(function, dict) else function
    if function is None or annotations.is_named_tuple(function):
        return False
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return module.endswith("functional_serializers") or module.partition(".")[0] not in (
        "pydantic",
        "collections",
    )


def _are_plain(values: Iterable[object]) -> bool:
    kinds = set(map(type, values))
    return kinds <= {str, type(None)} or kinds <= {str, int}


def _one_of(values: list[Any]) -> Schema:
    """Look an enum's member or a literal up by its JSON."""
    by_text = {encoding.write(value): value for value in values}

    def look_up(data: object) -> Any:
        if (text := encoding.write(data)) not in by_text:
            raise ValueError(f"it should be one of {b', '.join(by_text).decode()}")
        return by_text[text]

    return dict(_cs.no_info_plain_validator_function(look_up))


def _key_schema(validate: unions.Validate) -> Schema:
    """A key is always text, also where it stands for a number, True or None."""

    def read_key(key: object) -> Any:
        try:
            return validate(encoding.write(key))
        except ValidationError:
            if not isinstance(key, str):
                raise
            return validate(b"null" if key == "None" else key.encode())  # as pydantic writes it

    return dict(_cs.no_info_plain_validator_function(read_key))


def _accept_written_keys(fields: Any, *, by_alias: bool) -> None:
    """Read each field from the key that it is written under, and else from its other names."""
    named = fields if isinstance(fields, dict) else {field["name"]: field for field in fields}
    written = {
        name: field.get("serialization_alias", name) if by_alias else name
        for name, field in named.items()
    }
    for name, field in named.items():
        alias = field.get("validation_alias", name)
        paths = [[alias]] if isinstance(alias, str) else alias
        paths = paths if isinstance(paths[0], list) else [paths]
        others = [
            path for path in [*paths, [name]] if len(path) > 1 or path[0] not in written.values()
        ]
        if others or written[name] != name or alias != name:
            field["validation_alias"] = [[written[name]], *others]


def _declared_fields(cls: Any) -> Iterable[Any]:
    return dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else cls.__attrs_attrs__


def _with_defaults(cls: Any) -> set[str]:
    parameters = inspect.signature(cls).parameters
    required = {name for name, found in parameters.items() if found.default is found.empty}
    return {field.name for field in _declared_fields(cls) if _argument_name(field) not in required}


def _argument_name(field: Any) -> str:
    return str(getattr(field, "alias", field.name))


def _constructor(cls: Any) -> Callable[[dict[str, Any]], Any]:
    """Return what makes a dataclass or an attrs class, with the fields that `__init__` lacks."""
    taken = {field.name: _argument_name(field) for field in _declared_fields(cls) if field.init}

    def construct(values: dict[str, Any]) -> Any:
        record = cls(**{taken[name]: value for name, value in values.items() if name in taken})
        for name in values.keys() - taken.keys():
            object.__setattr__(record, name, values[name])
        return record

    return construct


def _struct_schema(annotation: Any) -> Schema:
    read = functools.cache(Reader)

    def decode_other(kind: Any, data: object) -> Any:
        with unions.noting_choices():
            return read(kind).validate(encoding.write(data))

    decode = msgspec.json.Decoder(annotation, dec_hook=decode_other).decode

    def validate(data: object) -> Any:
        try:
            return decode(encoding.write(data))
        except msgspec.ValidationError as error:
            raise ValueError(str(error)) from None

    return dict(_cs.no_info_plain_validator_function(validate))
