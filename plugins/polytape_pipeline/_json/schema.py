"""The pydantic models of a network and a patch. Their docstrings become the JSON Schema's text.

A field with its own validation code accepts any value here, so that the validator can report that
code. Its real constraints appear only in the JSON Schema.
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
MAX_PER_NETWORK = 10_000  # Pipelines, links or assets, and the ops of a patch.
MAX_PER_STAGE = 1_000  # Inputs, outputs, parameters, operations or assets.
MAX_KEYS = 256  # Input keys or output keys of one operation.
MAX_AXES = 64


def _documented_as(*choices: object, **schema: Any) -> WithJsonSchema:
    return WithJsonSchema({"enum": list(choices)} if choices else schema)


_BYTES = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 255}}
_SIZE = {"anyOf": [{"type": "integer", "minimum": 1}, {"type": "string", "pattern": "^param:"}]}
Count = Annotated[Any, _documented_as(type="integer", minimum=1)]
Text = Annotated[Any, _documented_as(type="string")]
Bytes = Annotated[Any, _documented_as(anyOf=[{"type": "string"}, _BYTES])]
Object = dict[str, Any]
_IN_NETWORK, _IN_STAGE = Field(max_length=MAX_PER_NETWORK), Field(max_length=MAX_PER_STAGE)
Keys = Annotated[list[str], Field(max_length=MAX_KEYS)]


@dataclass
class ErrorBudget:
    """How many more errors to collect before skipping objects, as pydantic would keep millions.

    Each enclosing object counts an error again, so the budget is several times a report's limit.
    """

    left: int = 1000


class Model(BaseModel):
    """The base class of all models. `tag` is saved under the key `type`."""

    model_config = ConfigDict(strict=True, extra="allow", use_attribute_docstrings=True)
    tag: ClassVar[str | None] = None

    @model_validator(mode="wrap")
    @classmethod
    def _checked(cls, data: Any, check: Any, info: Any) -> Any:
        """Treat null as an absent key, except for a patch's `value`."""
        budget = info.context or ErrorBudget()
        if budget.left <= 0:
            return data
        if isinstance(data, dict):
            data = {
                key: x
                for key, x in data.items()
                if (x is not None or key == "value") and not (key == "type" and cls.tag)
            }
        try:
            return check(data)
        except ValidationError as invalid:
            budget.left -= invalid.error_count()
            raise

    def saved(self) -> Object:
        """Return the saved form, without unknown keys and optional keys at their defaults."""
        found: Object = {"type": self.tag} if self.tag else {}
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if field.is_required() or value != field.get_default(call_default_factory=True):
                found[field.alias or name] = _saved(value)
        return {key: x for key, x in found.items() if key != "queue" or x}

    def unknown_keys(self, path: str) -> Iterator[tuple[str, str, Sequence[str]]]:
        """Yield each unknown key's path and name, with the valid keys of its object."""
        fields, dot = type(self).model_fields, "." if path else ""
        known = [field.alias or name for name, field in fields.items()]
        for key in self.model_extra or ():
            yield f"{path}{dot}{key}", key, known
        for name, key in zip(fields, known, strict=True):
            value = getattr(self, name)
            if isinstance(value, Model):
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
    """A shape that is either fixed or computed from the shapes of inputs.

    Incompatible input shapes raise a PortError with the code SHAPE_INCOMPATIBLE at run time.
    """

    op: Annotated[str, _documented_as(*SHAPE_OPS)]
    """How to compute the shape.

    `fixed` is `shape`. `same_as` is the shape of `input`, and `reshape_flat` is its element count.
    `concat_along` sums the shapes of `inputs` along `axis`. `broadcast_pair` broadcasts the shapes
    of `a` and `b`.
    """
    shape: Annotated[Any, _documented_as(type="array", items=_SIZE, maxItems=MAX_AXES)] = None
    """For `fixed`: the sizes, each an integer or `param:NAME`."""
    input: Text = None
    """For `same_as` and `reshape_flat`: the input's key."""
    inputs: Annotated[Any, _documented_as(type="array", items={"type": "string"}, minItems=1)] = (
        None
    )
    """For `concat_along`: the inputs' keys."""
    axis: Annotated[Any, _documented_as(type="integer", minimum=0)] = None
    """For `concat_along`: the axis, by default 0."""
    a: Text = None
    """For `broadcast_pair`: the first input's key."""
    b: Text = None
    """For `broadcast_pair`: the second input's key."""


class Port(Model):
    """An input or an output of a stage. Values are checked against it, and never reshaped."""

    name: str
    """The port's name, which is unique among the stage's inputs or outputs."""
    port_type: Annotated[str, _documented_as(*INPUT_TYPES, *OUTPUT_TYPES)]
    """An output is a `dynamic_output`, and an input is one of the other two.

    A `flexible_input` accepts any shape within its dimension bounds. An `exact_input` needs a
    `shape_expr` of fixed integers.
    """
    shape_expr: ShapeExpr | None = None
    """The shape of an `exact_input`, or of a shader's output with this name.

    If an output's shape is all integers, its element count is checked too.
    """
    required: bool | None = None
    """Whether a `flexible_input` must be present, by default true."""
    min_dimensions: int | None = None
    """The smallest rank of a `flexible_input`."""
    max_dimensions: int | None = None
    """The largest rank of a `flexible_input`."""
    shape_policy: str | None = None
    """Preserved, but has no effect."""
    size_policy: str | None = None
    """Preserved, but has no effect."""


class Operation(Model):
    """A step of a stage.

    Operations are not chained: each reads `input` and writes `output` unless it names its keys. It
    may read the run's inputs and all earlier outputs by name. It is an error to read a missing key,
    or to write a result that nothing reads.
    """

    tag = "operation"
    op_kind: Annotated[str, _documented_as(*OP_KINDS)]
    """The kind of operation.

    A `tensor_op` applies `operation` to each input, and result k goes to output key k. A `cpu`
    operation calls the registered function `operation` on the host. An `expression_cpu` evaluates
    the expressions in `named_arguments`; despite its name, it is fused into device kernels. A
    `shader` runs `wgsl`.
    """
    operation: str | None = None
    """The name of a built-in or registered tensor op or CPU op.

    The built-in CPU ops are `passthrough` and `debug_info`. Both return their first input as
    `output`, and `debug_info` also logs its inputs at the info level.
    """
    input_keys: Keys = []
    """The keys to read, by default `input`. A shader must name them.

    A `cpu` operation reads all keys by default, or with `["*"]`. An expression treats its other
    inputs as 0 past their ends. A shader's inputs must have the same number of elements.
    """
    output_keys: Keys = []
    """The keys to write, by default `output`. A shader must name them.

    An expression writes the keys of `named_arguments`, and a `cpu` operation those that it
    returns. A shader's outputs are float32, and keep their contents from the previous frame.
    """
    arguments: Object = {}
    """Keyword arguments, or names for an expression. `args` holds positional arguments.

    An argument can be a reference: `param:NAME`, `tensor:KEY`, `shape:KEY` or `size:KEY`.
    """
    named_arguments: Object = {}
    """Keyword arguments that override `arguments`, or the expression for each output key."""
    wgsl: str | None = None
    """A complete WGSL shader or a function body. A body stops at the end of its first input."""
    shader_parameters: Object = {}
    """A shader's constants. `2` is an i32, `2.0` is an f32, and `param:NAME` is a parameter."""
    workgroup_size: Annotated[list[int], Field(max_length=MAX_AXES)] = []
    """The first entry is the workgroup size of a shader body, by default 64."""
    dart_code: str | None = None
    """Preserved, but has no effect."""


class Stage(Model):
    """A sequence of operations, with ports and parameters."""

    tag = "stage"
    stage_id: str
    """The stage's id, which is unique in its pipeline."""
    stage_kind: Annotated[str, Field(examples=["DynamicStage"])]
    """`DynamicStage`. Any other kind is built as one, with a warning."""
    inputs: Annotated[list[Port], _IN_STAGE] = []
    """The input ports. If no operation names the only input, operations read it as `input`."""
    outputs: Annotated[list[Port], _IN_STAGE] = []
    """The output ports.

    A single output is the key with its name, or else the last operation's first output. Several
    outputs each need a key with their name.
    """
    parameters: Annotated[Object, _IN_STAGE] = {}
    """The initial values by name. Each fixes its type, so write `2.0` for a float."""
    operations: Annotated[list[Operation], _IN_STAGE] = []
    """The operations, in execution order."""
    assets: Annotated[list[str], _IN_STAGE] = []
    """The names of assets that the stage uses. They are only checked against the network's."""
    order: int | None = None
    """Preserved, but has no effect."""
    execution_target: str | None = None
    """Preserved, but has no effect."""
    resource: Object = {}
    """Preserved, but has no effect."""


class Connection(Model):
    """Feeds one stage's input from another stage's output."""

    from_stage: str
    """The id of the source stage."""
    to_stage: str
    """The id of the target stage."""
    from_output: str | None = None
    """The source's output port, by default its only one or the one called `output`."""
    to_input: str | None = None
    """The target's input port, by default its only one or the one called `input`."""


class Queue(Model):
    """The input queue's policy when frames arrive faster than they are processed."""

    strategy: Annotated[Any, _documented_as(*_queue.STRATEGIES)] = None
    """`process_all` (the default) and `batched` block the producer, and the others drop frames."""
    max_items_per_stream: Count = None
    """For `latest_n`: how many frames may wait for each stream, by default 1."""
    max_total_items: Count = None
    """For `process_all`, `batched` and `drop_on_overrun`: the queue's capacity, by default 10."""
    batch_size: Count = None
    """For `batched`: how many frames to collect before running, by default 1."""


class Pipeline(Model):
    """A list of stages with an input queue."""

    tag = "pipeline"
    id: str
    """The pipeline's id, which is unique in the network."""
    queue: Queue | None = None
    """The input queue."""
    stages: list[Stage]
    """The stages. They run in this order unless there are connections."""
    connections: list[Connection]
    """Explicit data flow between the stages, or an empty list to chain them in order."""
    enable_benchmarking: bool = False
    """Run each stage separately and wait for it, so that its timing includes the device's."""
    debug_enabled: bool = False
    """Log each event at the debug level."""
    parameters: Object = {}
    """Preserved, but has no effect."""
    metadata: Object = {}
    """Preserved, but has no effect."""


class LinkSource(Model):
    """The source of a link, in nested form."""

    pipeline: str = ""
    """Overrides `from_pipeline`."""
    output: str = ""
    """Overrides `from_output`."""


class LinkTarget(Model):
    """The target of a link, in nested form."""

    pipeline: str = ""
    """Overrides `to_pipeline`."""
    input: str = ""
    """Overrides `to_input`."""


class Link(Model):
    """Feeds one pipeline's input from another pipeline's output.

    It needs either the four flat keys, or `from` and `to`.
    """

    from_pipeline: str = ""
    """The id of the source pipeline."""
    from_output: str = ""
    """An output of the source's last stage."""
    to_pipeline: str = ""
    """The id of the target pipeline."""
    to_input: str = ""
    """An input that a stage of the target reads from the run."""
    source: LinkSource | None = Field(None, alias="from")
    """The source in nested form."""
    target: LinkTarget | None = Field(None, alias="to")
    """The target in nested form."""
    mode: Annotated[str, Field(examples=["latest", "latest_autorun"])] = "latest"
    """`latest` sets the target's input, and `latest_autorun` also queues a run of the target."""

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
    """Where an asset's data comes from."""

    type: Annotated[Any, _documented_as(*SOURCE_TYPES)] = None
    """The kind of source, by default `embedded`, which needs `text`, `bytes` or `data`.

    A `preloaded` asset must already be cached under its name. A `generated` one always fails to
    load.
    """
    text: Text = None
    """Embedded text."""
    bytes: Bytes = None
    """Embedded bytes, in base64 or as a list."""
    data: Bytes = None
    """Embedded data: a list of bytes, or a string that is text unless `type_hint` is binary."""
    path: Text = None
    """For `file`: a path from the network's folder. It must stay there or in `allow_folders`."""
    url: Text = None
    """For `url`: an http or https URL. It and its redirects must be on one of `allow_hosts`."""


class Asset(Model):
    """Named data for host code to read."""

    name: str
    """The asset's name, which is unique in the network."""
    source: Source
    """Where the data comes from."""
    required: bool = False
    """Whether a failure to load keeps the pipelines from starting."""
    strategy: Annotated[str, _documented_as(*_asset.STRATEGIES)] = "preload"
    """A `preload` asset is loaded when a pipeline starts, and others only on request."""
    cache: bool | None = None
    """Whether it stays cached when unreferenced, by default true only for `preload`."""
    type_hint: str | None = None
    """Marks a string in `source.data` as base64.

    The binary hints are `binary`, `bin`, `weights`, `texture`, `lut`, `lookuptable` and `tensor`.
    """
    metadata: Object = {}
    """Preserved, but has no effect."""


class Network(Model):
    """A network of pipelines, in version 1 of the format of gpu_pipeline.

    Integers must fit in 64 bits. A null is the same as an absent key.
    """

    json_schema: str | None = Field(None, alias="$schema")
    """Preserved, but has no effect."""
    schema_version: Annotated[int, _documented_as(1)]
    """The version of the format."""
    notes: str | None = None
    """Free text. Preserved, but has no effect."""
    pipelines: Annotated[list[Pipeline], _IN_NETWORK]
    """The pipelines."""
    inter_pipeline_links: Annotated[list[Link], _IN_NETWORK] = []
    """The links between pipelines."""
    assets: Annotated[list[Asset], _IN_NETWORK] = []
    """The assets, which all pipelines share."""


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
    """Return the JSON Schema of a network, with a description of every key."""
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **Network.model_json_schema(),
    }
