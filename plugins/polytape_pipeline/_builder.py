"""The builder API that assembles a stage from steps, ports and parameters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import polytape as pt
from polytape_pipeline import _dataflow
from polytape_pipeline._asset import Asset
from polytape_pipeline._errors import PortError, check_name, check_names, suggestion
from polytape_pipeline._parameters import Parameter
from polytape_pipeline._ports import Input, Output, check_dtype
from polytape_pipeline._stage import Hook, Stage
from polytape_pipeline._steps import shader_wrapper, tensors
from polytape_pipeline._steps.cpu import CpuFunction
from polytape_pipeline._steps.expression import Expression
from polytape_pipeline._steps.shader import Shader
from polytape_pipeline._steps.step import ALL_KEYS, Step

Keys = str | Sequence[str] | None


class StageBuilder:
    """Builds a `Stage` step by step. Every method except `build` returns the builder.

    Steps exchange values by key. Each step takes `inputs` and `outputs`, either one key or a list.
    By default a step reads what the previous step wrote, and the first step reads the stage's
    inputs. A step may overwrite a key that it reads. For `apply`, `cpu` and `merge`, `inputs="*"`
    means every value in the stage.

    All steps except `cpu` run on the device. Consecutive device steps, even across stages, are
    compiled into one fused tape for each set of input shapes. A value stays where it was written,
    in its own dtype, and is transferred only when a step needs it on the other side. `apply` and
    `cpu` receive a video `Frame` unchanged; other steps see it as float32 RGB from 0 to 255.

    Args:
        id: The stage's id, which must be unique in its pipeline.

    Example:
        >>> from polytape_pipeline import Pipeline, StageBuilder
        >>> stage = StageBuilder("scale").op("multiplyScalar", 2).expression("x + i").build()
        >>> with Pipeline("demo", [stage]) as pipeline:
        ...     pipeline.run_once([1.0, 2.0]).numpy().tolist()
        [2.0, 5.0]
    """

    def __init__(self, id: str) -> None:
        self._id = check_name(id, "a stage's id")
        self._steps: list[Step] = []
        self._inputs: list[Input] = []
        self._outputs: list[Output] = []
        self._parameters: list[Parameter] = []
        self._assets: list[Asset] = []
        self._hooks: dict[str, list[Hook]] = {"on_start": [], "on_stop": []}
        self._previous: tuple[str, ...] | None = None
        self._temporaries = 0

    def input(self, port: Input | str = "input", *arguments: Any, **options: Any) -> Self:
        """Declare an input port, given as an `Input` or as the arguments of one."""
        self._inputs.append(port if isinstance(port, Input) else Input(port, *arguments, **options))
        return self

    def output(self, port: Output | str = "output", *arguments: Any, **options: Any) -> Self:
        """Declare an output port, given as an `Output` or as the arguments of one."""
        declared = port if isinstance(port, Output) else Output(port, *arguments, **options)
        self._outputs.append(declared)
        return self

    def parameter(
        self,
        name: str,
        default: Any,
        *,
        min: float | None = None,
        max: float | None = None,
        choices: Collection[Any] | None = None,
        constant: bool = False,
    ) -> Self:
        """Declare a parameter that can be changed while the pipeline runs.

        Device steps receive numeric parameters as float32, int32 or bool tensors, so changing one
        does not recompile anything. Strings, enums and `constant` parameters are passed as Python
        values, and each new value records a new tape. A shader is recompiled for each value of a
        parameter that its source names.

        Args:
            name: The parameter's name.
            default: The initial value, which also fixes the type: a float, an int, a bool, a
                string, an enum member, a tuple of numbers of that length, or a list of numbers of
                any length.
            min: The smallest allowed number.
            max: The largest allowed number.
            choices: The allowed values.
            constant: Treat the value as a compile-time constant, as a size or an axis requires.
        """
        name = check_name(name, "a parameter's name")
        self._parameters.append(
            Parameter(name, default, min=min, max=max, choices=choices, constant=constant)
        )
        return self

    def asset(self, asset: Asset | str, *arguments: Any, **options: Any) -> Self:
        """Declare an asset, given as an `Asset` or as the arguments of one.

        The pipeline loads a `preload` asset when it starts, and holds it until it stops.
        """
        self._assets.append(
            asset if isinstance(asset, Asset) else Asset(asset, *arguments, **options)
        )
        return self

    def on_start(self, hook: Hook) -> Self:
        """Call `hook(pipeline)` each time the pipeline starts, after the assets are loaded."""
        self._hooks["on_start"].append(_check_callable(hook))
        return self

    def on_stop(self, hook: Hook) -> Self:
        """Call `hook(pipeline)` each time the pipeline stops, after the last frame."""
        self._hooks["on_stop"].append(_check_callable(hook))
        return self

    def op(
        self, name: str, /, *arguments: Any, inputs: Keys = None, outputs: Keys = None, **named: Any
    ) -> Self:
        """Add a step that applies a built-in or registered tensor op to each of its inputs.

        An argument can be a reference: `"param:NAME"`, or `"tensor:KEY"`, `"shape:KEY"` or
        `"size:KEY"` for any value in the stage. An unknown reference is a `ValueError`. The op
        receives a parameter as a tensor, except for a keyword argument that is not a float, such as
        an axis.

        The built-in ops are:

        - `addScalar`, `subtractScalar`, `multiplyScalar` and `divideScalar` take a number. Integer
          tensors become float32.
        - `add`, `subtract`, `multiply`, `divide`, `max` and `min` take `"tensor:KEY"`. Integers
          never wrap around: `add`, `subtract` and `multiply` return the first of float32 and int64
          that holds every possible result exactly, so uint8 frames give float32. Beyond that, a sum
          or product of unsigned integers is uint64 and anything else is int64, and a result or
          operand of a product that does not fit raises `DTypeError` at the next read.
        - `abs`, `sqrt`, `exp`, `log`, `sin`, `cos` and `tanh` take no arguments. `abs` returns
          float32 for int8 and int16, int64 for int32, and uint64 for int64.
        - `normalize` computes the z-score along the last axis, with no epsilon.
        - `sum` and `mean` take the keyword `axis`, by default -1. A sum of 32-bit integers is
          int64.
        - `fft` transforms all axes, and takes the keyword `isRealInput`, by default false. Complex
          numbers are pairs of reals: interleaved in a vector, or else along the last axis. A vector
          of odd length is treated as real.

        Args:
            name: The op's name. See also `register_tensor_op`.
            *arguments: The op's positional arguments.
            inputs: The keys to read.
            outputs: The keys to write, one for each input.
            **named: The op's keyword arguments.
        """
        keys = self._input_keys(inputs)
        written = self._output_keys(outputs, len(keys))
        if len(written) != len(keys):
            raise pt.ArgumentError(
                f"{name} needs one output key for each of its inputs {keys}, but got {written}"
            )
        return self._add(tensors.TensorOp(name, keys, written, arguments, named))

    def apply(
        self, function: Callable[..., Any], *, inputs: Keys = None, outputs: Keys = None
    ) -> Self:
        """Add a step that calls a function of tensors or frames, such as a module.

        The function is recorded as by `pt.jit`, without gradients. Tensors that it closes over are
        state, which all streams share.

        Args:
            function: Receives the inputs in order, and as keywords the stage's parameters that
                appear in its signature. It returns one result, a tuple, or a dict by output key.
            inputs: The keys to read.
            outputs: The keys to write. Pass `()` for a function that returns nothing.
        """
        keys = self._input_keys(inputs, allow_all=True), self._output_keys(outputs)
        return self._add(
            tensors.Function(_check_callable(function), _function_name(function), *keys)
        )

    def expression(self, text: str, *, inputs: Keys = None, outputs: str | None = None) -> Self:
        """Add a step that evaluates an arithmetic expression for each element of its first input.

        The expression is lowered to tensor ops and fused. The result is float32, in the shape of
        the primary input, which is `input` if the step reads that key and otherwise the first.

        - Names are looked up in this order: the constants `pi`, `e` and `tau`; the element `x`, its
          flat index `i` and the element count `n`; a numeric parameter; in a JSON network, a key of
          `arguments`; and element `i` of another input.
        - The operators, from lowest to highest precedence, are `?:`, `||`, `&&`, `==` `!=`, `<`
          `<=` `>` `>=`, `+` `-`, `*` `/` `%`, and unary `-` `!`. Comparisons give 1 or 0, so `a < b
          < c` means `(a < b) < c`; write `a < b && b < c` instead.
        - The functions are `sin`, `cos`, `tan`, `asin`, `acos`, `atan`, `sqrt`, `abs`, `exp`,
          `log`, `floor`, `ceil`, `round`, `sign`, `fract`, `atan2`, `pow`, `min`, `max` and
          `clamp(v, lo, hi)`.

        As in Dart, `%` is never negative and `round` rounds ties away from zero. Arithmetic is in
        float32, except that `i`, float64 and wide integers use float64 where the device has it,
        which keeps indices exact.

        Args:
            text: The expression.
            inputs: The keys to read. All inputs must have the same number of elements.
            outputs: The key to write.

        Raises:
            ExpressionError: If the expression does not parse.
        """
        keys, written = self._input_keys(inputs), self._output_keys(outputs)
        texts = dict.fromkeys(written, check_name(text, "an expression"))
        return self._add(Expression(texts, "expression", keys, written, {}, pads=False))

    def model(self, source: Any, *, inputs: Keys = None, outputs: Keys = None) -> Self:
        """Add a step that runs a tape or an ONNX model.

        Inputs and results are matched by name if all keys are the model's own names, and by
        position otherwise. A key that is the model's name for another position is an error. A tape
        keeps its state between frames.

        Args:
            source: A file path, a `Tape`, a `Program` or an ONNX `Model`.
            inputs: The keys to read.
            outputs: The keys to write.
        """
        return self._add(
            tensors.Model(source, "model", self._input_keys(inputs), self._output_keys(outputs))
        )

    def shader(
        self,
        source: str,
        *,
        inputs: Keys = None,
        outputs: Keys = None,
        constants: Mapping[str, Any] | None = None,
        shape: Sequence[int] | Callable[..., Sequence[int]] | None = None,
        dtype: Any = pt.float32,
        grid: Sequence[int] | Callable[..., Sequence[int]] | None = None,
        workgroup_size: int | None = None,
        reuse: bool = True,
    ) -> Self:
        """Add a step that runs a WGSL compute shader.

        A shader needs a WebGPU device, and a software one such as llvmpipe will do. On WebGPU it is
        replayed on the tape between the fused kernels. A pipeline on another backend opens a WebGPU
        engine for its shaders, transfers their data through the host, and logs that once.

        The source takes one of three forms. Without `@compute` and `@binding` it is a function
        body, which may be preceded by helper functions.

        - A body that returns a value computes one element. It sees `input_val` or `input0`,
          `input1` and so on, which are 0 past the end of their input; `index`; and `outputIndex` if
          there are several outputs.
        - Any other body sees `index` and the buffers `input_0`, `output_0` and so on.
        - A complete shader binds the inputs and then the outputs by position in group 0. If it has
          no `@binding`, it gets the same buffers as a body.

        An `f32` buffer accepts any input and converts its values; other buffers take the data as it
        is. Past 65,535 workgroups the default grid continues along y, so a complete shader for
        large frames must compute its index as `id.x + id.y * num_workgroups.x * size`.

        Each parameter that the source names becomes a `const`: `bool`; `i32` for an int or an
        enum's position; `f32` for a float or a numeric string; and `vec2` to `vec4` or an array for
        a sequence. `${NAME}` inserts its literal. No other text ever reaches the source.

        Preprocessor directives stand on lines of their own:

        - `#if NAME`, `#if NAME == value`, `#elif`, `#else` and `#endif` keep one branch. The other
          comparisons work too, and a name that is not a parameter is false.
        - `#for i in range(NAME)` and `#endfor` repeat lines, replacing the word `i`. Inside the
          loop, `weight${i}` names the parameters `weight0`, `weight1` and so on.

        A directive that is malformed or exceeds a size limit raises `ExpressionError`.

        Args:
            source: The WGSL source.
            inputs: The keys to read.
            outputs: The keys to write.
            constants: More constants by name. The stage's parameters take precedence over them.
            shape: The outputs' shape, by default that of the output port or the first input. It may
                be a function such as `lambda shapes, bins: (shapes["input"][0], bins)`, which
                receives the input shapes by key and the parameters in its signature.
            dtype: The outputs' dtype. A body supports float32, int32 and uint32.
            grid: The workgroup counts on up to three axes, or a function as for `shape`. By default
                there is one thread for each element of the first output.
            workgroup_size: The workgroup size of a body, by default 64.
            reuse: Start each output with its contents after the stream's previous frame, so that
                the shader can accumulate. `False` starts from zeros and saves two copies.
        """
        source = check_name(source, "a shader's source")
        keys = self._input_keys(inputs), self._output_keys(outputs)
        return self._add(
            Shader(
                source,
                "shader",
                *keys,
                constants or {},
                threads=workgroup_size,
                aligned=shader_wrapper.is_body(source),
                shape=shape,
                dtype=check_dtype(dtype),
                grid=grid,
                reuse=reuse,
                within_input=False,
            )
        )

    def cpu(
        self,
        function: Callable[..., Any],
        *,
        inputs: Keys = None,
        outputs: Keys = None,
        executor: str = "inline",
        workers: int = 1,
    ) -> Self:
        """Add a step that calls a function of NumPy arrays or frames on the host.

        The inputs are read-only, so write to a copy. The results are copied, so the function may
        reuse its output buffer.

        Args:
            function: Called as in `apply`, with parameters as Python values.
            inputs: The keys to read.
            outputs: The keys to write. Pass `()` for a function that returns nothing.
            executor: `"inline"` runs the function on the thread that submits to the device.
                `"thread"` runs it on its own thread, while later frames advance up to this step.
                `"process"` does the same in a process that lives until `Pipeline.close`. The
                function is sent there once with cloudpickle (the `pipeline` extra), so a script
                needs no `__main__` guard, and what it prints goes to stderr. If the process dies,
                that frame fails with `PipelineError` and a new process takes the next one.
            workers: How many frames the function may process at once. Results keep their order.
                Keep state in the function only with one worker.
        """
        keys = self._input_keys(inputs, allow_all=True), self._output_keys(outputs)
        return self._add(
            CpuFunction(
                _check_callable(function), _function_name(function), *keys, executor, workers
            )
        )

    def merge(
        self,
        how: str = "average",
        weights: Mapping[str, float] | None = None,
        *,
        inputs: Keys = None,
        outputs: str | None = None,
    ) -> Self:
        """Add a step that combines values of the same shape into one.

        As the first step, it takes all of the stage's inputs. A frame whose values differ in shape
        fails with `PortError`.

        Args:
            how: `"average"`, `"sum"`, `"maximum"`, `"minimum"`, `"first"`, `"last"` or
                `"weighted_average"`. A sum of integers is exact, like the op `add`.
            weights: For `"weighted_average"`, the weights by key or by stream id. A missing weight
                is 1.
            inputs: The keys to read.
            outputs: The key to write.
        """
        is_first = inputs is None and self._previous is None
        keys = ALL_KEYS if is_first else self._input_keys(inputs, allow_all=True)
        return self._add(tensors.Merge(how, weights, keys, self._output_keys(outputs)))

    def split(
        self,
        outputs: Sequence[str],
        *,
        axis: int = 0,
        sizes: Sequence[int] | None = None,
        inputs: str | None = None,
    ) -> Self:
        """Add a step that splits a value along an axis, with one part for each output key.

        Args:
            outputs: The keys to write.
            axis: The axis to split.
            sizes: The size of each part. By default the parts are equal.
            inputs: The key to read.
        """
        return self._add(
            tensors.Split(axis, sizes, self._input_keys(inputs), self._output_keys(outputs))
        )

    def build(self) -> Stage:
        """Validate the steps and return the stage.

        If no ports were declared, keys that are read but never written become inputs, and several
        outputs of the last step become outputs.

        Raises:
            PortError: If nothing reads a step's result, or a key or an output has no source.
        """
        for what, declared in (
            ("input", self._inputs),
            ("output", self._outputs),
            ("parameter", self._parameters),
        ):
            names = Counter(x.name for x in declared)
            if duplicates := [name for name, times in names.items() if times > 1]:
                raise pt.ArgumentError(
                    f"the stage {self._id!r} declares the {what} {duplicates[0]!r} twice"
                )
        parameters = {x.name: x for x in self._parameters}
        for step in self._steps:
            step.check(parameters)
            if undeclared := [name for name in step.parameters if name not in parameters]:
                raise pt.ArgumentError(
                    f"the stage {self._id!r} has no parameter {undeclared[0]!r}; "
                    f"{suggestion(undeclared[0], parameters)}"
                )
        inputs = self._input_ports()
        stage = Stage(
            self._id,
            self._steps,
            inputs=inputs,
            outputs=self._output_ports(inputs),
            parameters=self._parameters,
            assets=self._assets,
            on_start=self._hooks["on_start"],
            on_stop=self._hooks["on_stop"],
        )
        name = stage._result_names[0]
        is_ambiguous = len(stage._last) > 1 or (stage._last and stage._last_key is None)
        if len(stage.outputs) == 1 and name not in stage._written and is_ambiguous:
            raise PortError(
                f"no step of {self._id!r} writes {name!r}; {suggestion(name, stage._written)}"
            )
        for _, error in _dataflow.unused_steps(stage):
            error.add_note("A function that is called only for its effects needs outputs=().")
            raise error
        return stage

    def _input_ports(self) -> list[Input]:
        """Infer the input ports. A stage that declares its inputs may read no others."""
        available = [*ALL_KEYS, *(port.name for port in self._inputs)]
        is_closed, free = any(port.asset is None for port in self._inputs), list[str]()
        for step in self._steps:
            for key in step.reads:
                if key not in available and is_closed:
                    raise PortError(
                        f"the step {step.name} of {self._id!r} reads {key!r}, which is neither an "
                        f"input nor written by an earlier step; {suggestion(key, available[1:])}"
                    )
                if key not in available and key not in free:
                    free.append(key)
            available += step.outputs
        if any(step.inputs == ALL_KEYS for step in self._steps[:1]):
            return self._inputs
        if not self._inputs and free in ([], ["input"]):
            return []
        return [*map(Input, free), *self._inputs]

    def _output_ports(self, inputs: Sequence[Input]) -> list[Output]:
        if not self._outputs and len(self._previous or ()) > 1:
            return [Output(key) for key in self._previous or ()]
        available = [
            *(x.name for x in inputs or [Input()]),
            *(k for x in self._steps for k in x.outputs),
        ]
        for port in self._outputs:
            if len(self._outputs) > 1 and port.name not in available:
                raise PortError(
                    f"no step of {self._id!r} writes {port.name!r}; "
                    f"{suggestion(port.name, available)}"
                )
        return self._outputs

    def _input_keys(self, inputs: Keys, *, allow_all: bool = False) -> tuple[str, ...]:
        if inputs is None:
            declared = tuple(port.name for port in self._inputs)
            has_frame = any(port.asset is None for port in self._inputs)
            return self._previous or (declared if has_frame else ("input", *declared))
        keys = check_names(inputs, "a key")
        if not keys or (ALL_KEYS[0] in keys and not (allow_all and keys == ALL_KEYS)):
            raise pt.ArgumentError(
                f"inputs must be one or more keys, or '*' for apply, cpu and merge, not {inputs!r}"
            )
        return keys

    def _output_keys(self, outputs: Keys, count: int = 1) -> tuple[str, ...]:
        if outputs is not None:
            return check_names(outputs, "a key")
        self._temporaries += count
        return tuple(f"temp_{k}" for k in range(self._temporaries - count, self._temporaries))

    def _add(self, step: Step) -> Self:
        self._steps.append(step)
        self._previous = step.outputs or self._previous
        return self


def _check_callable(value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise pt.DTypeError(f"expected a function, not {value!r:.60}")
    return value


def _function_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)
