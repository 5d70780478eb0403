"""The objects of a network and of a patch.

A field that has a validation code of its own takes any value here, and shows the right ones only in
the JSON Schema.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WithJsonSchema, model_validator

from polytape_pipeline import _asset, _queue

OP_KINDS = ("tensor_op", "cpu", "expression_cpu", "shader")
SHAPE_OPS = ("fixed", "same_as", "reshape_flat", "concat_along", "broadcast_pair")
INPUT_TYPES, OUTPUT_TYPES = ("flexible_input", "exact_input"), ("dynamic_output",)
SOURCE_TYPES = ("embedded", "file", "url", "preloaded", "generated")
MOST_IN_NETWORK = 10_000  # Pipelines, links or assets, and a patch's ops.
MOST_IN_STAGE = 1_000  # Inputs, outputs, parameters, operations or assets.
MOST_KEYS = 256  # That an operation reads, or writes.
MOST_AXES = 64


def _shown(*choices: object, **schema: Any) -> WithJsonSchema:
    return WithJsonSchema({"enum": list(choices)} if choices else schema)


_BYTES = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 255}}
_SIZE = {"anyOf": [{"type": "integer", "minimum": 1}, {"type": "string", "pattern": "^param:"}]}
Count = Annotated[Any, _shown(type="integer", minimum=1)]
Text = Annotated[Any, _shown(type="string")]
Bytes = Annotated[Any, _shown(anyOf=[{"type": "string"}, _BYTES])]
Object = dict[str, Any]
_IN_NETWORK, _IN_STAGE = Field(max_length=MOST_IN_NETWORK), Field(max_length=MOST_IN_STAGE)
Keys = Annotated[list[str], Field(max_length=MOST_KEYS)]


@dataclass
class Patience:
    """The errors after which no more objects are checked, as pydantic would keep millions.

    Each object around an error counts it again, so this is some times what a report takes.
    """

    left: int = 1000


class Model(BaseModel):
    """`tag` is saved as its `type`."""

    model_config = ConfigDict(strict=True, extra="allow")
    tag: ClassVar[str | None] = None

    @model_validator(mode="wrap")
    @classmethod
    def _checked(cls, given: Any, check: Any, info: Any) -> Any:
        """A null is an absent key, but where a field takes it as a value."""
        patience = info.context or Patience()
        if patience.left <= 0:
            return given
        if isinstance(given, dict):
            given = {
                key: x
                for key, x in given.items()
                if (x is not None or key == "value") and not (key == "type" and cls.tag)
            }
        try:
            return check(given)
        except ValidationError as invalid:
            patience.left -= invalid.error_count()
            raise

    def saved(self) -> Object:
        """Without unknown keys, and without optional ones that are empty or as by default."""
        found: Object = {"type": self.tag} if self.tag else {}
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if field.is_required() or value != field.get_default(call_default_factory=True):
                found[field.alias or name] = _saved(value)
        return {key: x for key, x in found.items() if key != "queue" or x}

    def unknown_keys(self, path: str) -> Iterator[tuple[str, str, Sequence[str]]]:
        """Each one's path and name, and the names that its object has."""
        fields, dot = type(self).model_fields, "." * bool(path)
        known = [field.alias or name for name, field in fields.items()]
        for key in self.model_extra or ():
            yield f"{path}{dot}{key}", key, known
        for name, key in zip(fields, known, strict=True):
            if isinstance(value := getattr(self, name), Model):
                yield from value.unknown_keys(f"{path}{dot}{key}")
            for index, item in enumerate(value if isinstance(value, list) else ()):
                if isinstance(item, Model):
                    yield from item.unknown_keys(f"{path}{dot}{key}[{index}]")


def _saved(value: Any) -> Any:
    if isinstance(value, Model):
        return value.saved()
    if isinstance(value, dict):
        return {key: _saved(x) for key, x in value.items()}
    return [_saved(x) for x in value] if isinstance(value, list) else value


class ShapeExpr(Model):
    """A shape: fixed, or from those of inputs."""

    op: Annotated[str, _shown(*SHAPE_OPS)]
    shape: Annotated[Any, _shown(type="array", items=_SIZE, maxItems=MOST_AXES)] = None
    input: Text = None
    inputs: Annotated[Any, _shown(type="array", items={"type": "string"}, minItems=1)] = None
    axis: Annotated[Any, _shown(type="integer", minimum=0)] = None
    a: Text = None
    b: Text = None


class Port(Model):
    """An input or an output of a stage."""

    name: str
    port_type: Annotated[str, _shown(*INPUT_TYPES, *OUTPUT_TYPES)]
    shape_expr: ShapeExpr | None = None
    required: bool | None = None
    min_dimensions: int | None = None
    max_dimensions: int | None = None
    shape_policy: str | None = None
    size_policy: str | None = None


class Operation(Model):
    """A step of a stage."""

    tag = "operation"
    op_kind: Annotated[str, _shown(*OP_KINDS)]
    operation: str | None = None
    input_keys: Keys = []
    output_keys: Keys = []
    arguments: Object = {}
    named_arguments: Object = {}
    wgsl: str | None = None
    shader_parameters: Object = {}
    workgroup_size: Annotated[list[int], Field(max_length=MOST_AXES)] = []
    dart_code: str | None = None


class Stage(Model):
    """Operations in order, with their ports and parameters."""

    tag = "stage"
    stage_id: str
    stage_kind: Annotated[str, Field(examples=["DynamicStage"])]
    inputs: Annotated[list[Port], _IN_STAGE] = []
    outputs: Annotated[list[Port], _IN_STAGE] = []
    parameters: Annotated[Object, _IN_STAGE] = {}
    operations: Annotated[list[Operation], _IN_STAGE] = []
    assets: Annotated[list[str], _IN_STAGE] = []
    order: int | None = None
    execution_target: str | None = None
    resource: Object = {}


class Connection(Model):
    """From a stage's output to another's input."""

    from_stage: str
    to_stage: str
    from_output: str | None = None
    to_input: str | None = None


class Queue(Model):
    """How frames wait."""

    strategy: Annotated[Any, _shown(*_queue.STRATEGIES)] = None
    max_items_per_stream: Count = None
    max_total_items: Count = None
    batch_size: Count = None


class Pipeline(Model):
    """Stages, which run in their order unless there are connections."""

    tag = "pipeline"
    id: str
    queue: Queue | None = None
    stages: list[Stage]
    connections: list[Connection]
    enable_benchmarking: bool = False
    debug_enabled: bool = False
    parameters: Object = {}
    metadata: Object = {}


class LinkSource(Model):
    """Where a link begins."""

    pipeline: str = ""
    output: str = ""


class LinkTarget(Model):
    """Where a link ends."""

    pipeline: str = ""
    input: str = ""


class Link(Model):
    """From a pipeline's output to another's input, in four flat keys or in `from` and `to`."""

    from_pipeline: str = ""
    from_output: str = ""
    to_pipeline: str = ""
    to_input: str = ""
    source: LinkSource | None = Field(None, alias="from")
    target: LinkTarget | None = Field(None, alias="to")
    mode: Annotated[str, Field(examples=["latest", "latest_autorun"])] = "latest"

    def model_post_init(self, context: Any, /) -> None:
        if self.source is not None:
            self.from_pipeline, self.from_output = self.source.pipeline, self.source.output
        if self.target is not None:
            self.to_pipeline, self.to_input = self.target.pipeline, self.target.input

    @property
    def autorun(self) -> bool:
        return self.mode.lower() == "latest_autorun"

    def saved(self) -> Object:
        flat = {key: x for key, x in super().saved().items() if key not in ("from", "to")}
        return flat | {"mode": "latest_autorun" if self.autorun else "latest"}


class Source(Model):
    """Where an asset's data is."""

    type: Annotated[Any, _shown(*SOURCE_TYPES)] = None
    text: Text = None
    bytes: Bytes = None
    data: Bytes = None
    path: Text = None
    url: Text = None


class Asset(Model):
    """Data by name, for host code to read."""

    name: str
    source: Source
    required: bool = False
    strategy: Annotated[str, _shown(*_asset.STRATEGIES)] = "preload"
    cache: bool | None = None
    type_hint: str | None = None
    metadata: Object = {}


class Network(Model):
    """A network of pipelines, in version 1 of the format of gpu_pipeline."""

    json_schema: str | None = Field(None, alias="$schema")
    schema_version: Annotated[int, _shown(1)]
    notes: str | None = None
    pipelines: Annotated[list[Pipeline], _IN_NETWORK]
    inter_pipeline_links: Annotated[list[Link], _IN_NETWORK] = []
    assets: Annotated[list[Asset], _IN_NETWORK] = []


class SetParam(Model):
    op: Literal["set_param"]
    stage_id: str
    name: str
    value: Any


class AddOperation(Model):
    op: Literal["add_operation"]
    stage_id: str
    operation: Operation
    index: int | None = None


class ReplaceStage(Model):
    op: Literal["replace_stage"]
    target_stage_id: str
    stage: Stage


Change = Annotated[SetParam | AddOperation | ReplaceStage, Field(discriminator="op")]


class Patch(Model):
    tag = "patch"
    pipeline_id: str
    ops: Annotated[list[Change], _IN_NETWORK]


def network_schema() -> Object:
    """The JSON Schema of a network."""
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **Network.model_json_schema(),
    }
