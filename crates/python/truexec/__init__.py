"""Builds, runs and measures inference engines for ONNX models.

    engine = truexec.build("model.onnx", precision="fp16", dims={"batch": 8})
    outputs = engine.run({"x": array})

Tensors are given by name: NumPy arrays, or those of any library with DLPack, which are not copied.
Long calls release the GIL. A missing file raises `FileNotFoundError`, and any other failure an `Error`,
mostly of a subclass that says its kind, such as `InputError` or `OutOfMemoryError`.
If the device "auto" has to take the CPU, a `RuntimeWarning` says why.
"""

import json
import math
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from numbers import Integral
from os import PathLike, fspath
from typing import Any

from truexec import _native, _state, _tensors
from truexec._native import (
    CapacityError,
    DeviceLostError,
    DeviceUnavailableError,
    Error,
    FileError,
    InputError,
    ModelFileError,
    OptionError,
    OutOfMemoryError,
    UnsupportedModelError,
    __version__,
)
from truexec._state import StatefulContext

__all__ = [
    "Binding",
    "CapacityError",
    "Context",
    "DeviceLostError",
    "DeviceUnavailableError",
    "Engine",
    "Error",
    "FileError",
    "InputError",
    "ModelFileError",
    "OptionError",
    "OutOfMemoryError",
    "StatefulContext",
    "UnsupportedModelError",
    "__version__",
    "build",
    "load",
    "quantize",
    "register_with_onnxruntime",
]

Path = str | PathLike[str]
Shapes = str | Mapping[str, Sequence[int]]
Tensors = Mapping[str, Any]
Samples = Path | Tensors | Iterable[Tensors]


def _count(what: str, number: int) -> int:
    if not isinstance(number, Integral) or number < 0:
        raise OptionError(f"{what} must be a whole number that is not negative, and is {number!r}")
    return number


def _shapes(shapes: Shapes | None) -> str | dict[str, list[int]]:
    if isinstance(shapes, str):
        return shapes
    return {
        name: [_count(f"each size of `{name}`", size) for size in shape]
        for name, shape in (shapes or {}).items()
    }


def _samples(calibration: Samples | None) -> object:
    if isinstance(calibration, str | PathLike):
        return fspath(calibration)
    if calibration is None or isinstance(calibration, Mapping):
        return None if calibration is None else _tensors.borrow(calibration)
    return lambda: map(_tensors.borrow, calibration)


def _settings(calibration: Samples | None, **options: object) -> dict[str, Any]:
    """Options in the text that the command takes. A list stands for an option that is repeated."""
    text = [
        (name, str(value))
        for name, values in options.items()
        for value in (values if isinstance(values, list) else [values])
        if value is not None
    ]
    return {"text": text, "calibration": _samples(calibration)}


def _names(patterns: str | Sequence[str]) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def _paths(paths: Path | Sequence[Path]) -> list[str]:
    return [fspath(path) for path in ([paths] if isinstance(paths, str | PathLike) else paths)]


class Binding:
    """A context with its GPU tensors and its stream, checked once so that each inference costs little.

    Write new data into the same input tensors between runs. `Context.bind` makes one.
    """

    def __init__(
        self, context: _native.Context, inputs: Tensors, outputs: Tensors | None, stream: int | None
    ):
        self._context, self._inputs = context, _tensors.borrow(inputs)
        self._given = dict(outputs or {})
        self._example = next(iter([*inputs.values(), *self._given.values()]), None)
        self._allocate()
        self._stream = _tensors.current_stream(self._example) if stream is None else stream

    def _allocate(self) -> None:
        layouts = self._context.prepare(self._inputs)
        made = {
            name: self._given[name]
            if name in self._given
            else _tensors.empty_beside(self._example, dtype, shape)
            for name, dtype, shape, _ in layouts
        }
        self.outputs: dict[str, Any] = made | self._given
        self._outputs = _tensors.borrow(self.outputs)
        self._has_bounds = any(is_upper_bound for *_, is_upper_bound in layouts)

    def run(self) -> dict[str, Any]:
        """Runs one inference to its end, and returns its `results`."""
        while True:
            try:
                self._context.enqueue(self._stream, self._inputs, self._outputs, True)
                return self.results()
            except CapacityError:
                self._allocate()

    def results(self) -> dict[str, Any]:
        """`outputs`. Where the data decides a size, this waits, and gives a view of that size."""
        if not self._has_bounds:
            return self.outputs
        self.synchronize()
        shapes = zip(self.outputs.items(), self._context.output_shapes(), strict=True)
        return {
            name: tensor.reshape(-1)[: math.prod(shape)].reshape(shape) for (name, tensor), shape in shapes
        }

    def enqueue(self) -> None:
        """Queues one inference on the stream and returns. Keep this object until it is done."""
        self._context.enqueue(self._stream, self._inputs, self._outputs, False)

    def synchronize(self) -> None:
        """Waits for what was queued, and raises `InputError` if an index was out of range.

        After a `CapacityError`, `outputs` are new and larger tensors, and the inference can be queued again.
        """
        try:
            self._context.synchronize()
        except CapacityError:
            self._allocate()
            raise


class Context:
    """The memory of one inference at a time. `Engine.context` makes one."""

    def __init__(self, native: _native.Context):
        self._native = native

    def run(self, inputs: Tensors) -> dict[str, Any]:
        """One inference. Host inputs give NumPy arrays, and GPU inputs tensors of their own library."""
        example = (
            next(filter(_tensors.is_on_gpu, inputs.values()), None) if isinstance(inputs, Mapping) else None
        )
        if example is None:
            return _tensors.to_numpy(self._native.run(_tensors.borrow(inputs)))
        if not self._native.needs_host_tensors:
            return self.bind(inputs).run()
        outputs = self.run({name: _tensors.to_host(tensor) for name, tensor in inputs.items()})
        return {name: _tensors.copy_beside(example, array) for name, array in outputs.items()}

    def bind(self, inputs: Tensors, outputs: Tensors | None = None, *, stream: int | None = None) -> Binding:
        """Ties the context to GPU tensors. Outputs that are left out are allocated.

        `stream` must be a live CUDA stream's handle. The default is PyTorch's or CuPy's current one.
        """
        return Binding(self._native, inputs, outputs, stream)


class Engine:
    """A model compiled for a device, from `build` or `load`. Threads may share it."""

    def __init__(self, native: _native.Engine):
        self._native, self._local = native, threading.local()
        if reason := native.why_no_gpu():
            message = f'truexec is using the CPU, because {reason}. With device="cpu" it does not warn'
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def __repr__(self) -> str:
        return repr(self._native)

    @property
    def summary(self) -> dict[str, Any]:
        """What it executes: its device, inputs, outputs, kernels, memory and notes."""
        return dict(json.loads(self._native.summary()))

    @property
    def notes(self) -> list[str]:
        """What its build or load had to say, such as which nodes were pinned because FP16 would overflow."""
        return self._native.notes

    @property
    def search(self) -> dict[str, Any] | None:
        """After a build in the precision "best": the `candidates` that were tried, and the `chosen` one."""
        search: dict[str, Any] | None = json.loads(self._native.search)
        return search

    @property
    def metadata(self) -> dict[str, str]:
        """The model's keys and values, such as class names."""
        return self._native.metadata()

    def save(self, path: Path) -> None:
        """Writes the engine's file, or leaves what was there."""
        self._native.save(path)

    def context(self) -> Context:
        """A new execution context. All contexts share the weights."""
        return Context(self._native.context())

    def run(self, inputs: Tensors) -> dict[str, Any]:
        """`Context.run`, in a context that each thread has to itself."""
        if not hasattr(self._local, "context"):
            self._local.context = self.context()
        context: Context = self._local.context
        return context.run(inputs)

    def stateful_context(
        self, state: Mapping[str, str] | None = None, *, capacity: int | None = None
    ) -> StatefulContext:
        """A new context that feeds outputs back to inputs on the device.

        `state` has the output for each such input. Without it they are found by the graph's structure and
        names. A cache has room for `capacity` positions, by default 2048.
        """
        room = None if capacity is None else _count("capacity", capacity)
        return StatefulContext(self._native.stateful_context(dict(state or {}), room))

    def generate(
        self,
        prompts: _state.Prompts,
        tokens: int,
        *,
        tokenizer: Path | None = None,
        inputs: Tensors | None = None,
        stop: int | Sequence[int] = (),
        on_token: Callable[[list[int]], object] | None = None,
        state: Mapping[str, str] | None = None,
        capacity: int | None = None,
    ) -> Any:
        """Continues `prompts` greedily by `tokens`, or until each has given an id of `stop`.

        Ids, as one list or an array or lists of any lengths, give the new ids as an array of batch x tokens.
        So do tensors by name. Text, which needs a `tokenizer.json`, gives the new text. `inputs` are what
        else the decoder takes, such as an encoder's result. `on_token` gets each sequence's next id at once.
        """
        words = None if tokenizer is None else _native.Tokenizer(tokenizer)
        ends = [int(stop)] if isinstance(stop, Integral | int) else list(stop)
        named = prompts if isinstance(prompts, Mapping) else None
        request = {
            "prompts": _state.to_ids(prompts, words) if named is None else None,
            "inputs": _tensors.borrow({**(named or {}), **(inputs or {})}),
            "tokens": _count("tokens", tokens),
            "stop": ends,
            "on_token": on_token,
        }
        wanted = (dict(state or {}), None if capacity is None else _count("capacity", capacity))
        if getattr(self._local, "decoder_is_for", None) != wanted:
            self._local.decoder, self._local.decoder_is_for = self._native.decoder(*wanted), wanted
        new = _tensors.to_numpy(self._local.decoder.generate(request))["tokens"]
        if words is None or not _state.is_text(prompts):
            return new
        texts = [words.decode([token for token in row if token not in ends]) for row in new.tolist()]
        return texts[0] if isinstance(prompts, str) else texts

    def generate_inputs(self, shapes: Shapes | None = None, *, seed: int = 0) -> dict[str, Any]:
        """Valid inputs: ids within their table, large positions, masks of ones, and random numbers."""
        return _tensors.to_numpy(self._native.generate_inputs(_shapes(shapes), seed))

    def bench(
        self,
        inputs: Tensors | None = None,
        *,
        shapes: Shapes | None = None,
        duration: float | None = None,
        iterations: int | None = None,
        streams: int = 1,
        serial: bool = False,
        transfers: bool = True,
        cuda_graph: bool = True,
        profile: bool = False,
    ) -> dict[str, Any]:
        """Checks and measures the engine, and returns the report of `truexec bench --json`.

        Outputs that are not finite are timed too, and fail one of the report's `checks`.
        """
        request = {
            "inputs": _tensors.borrow(inputs),
            "shapes": _shapes(shapes),
            "duration": duration,
            "iterations": None if iterations is None else _count("iterations", iterations),
            "streams": _count("streams", streams),
            "serial": serial,
            "transfers": transfers,
            "cuda_graph": cuda_graph,
            "profile": profile,
        }
        return dict(json.loads(self._native.bench(request)))


def build(
    model: Path,
    *,
    device: str = "auto",
    precision: str | None = None,
    shapes: Shapes | None = None,
    dims: Mapping[str, int] | None = None,
    inputs: Tensors | None = None,
    min_shapes: Shapes | None = None,
    max_shapes: Shapes | None = None,
    prepare: Shapes | Sequence[Shapes] = (),
    pad: bool = False,
    skip_padding: bool = False,
    pins: Mapping[str, str] | None = None,
    architecture: str | int | None = None,
    memory_limit: str | int | None = None,
    calibration: Samples | None = None,
    max_error: float | None = None,
    synthetic_scales: bool = False,
    calibrator: str | None = None,
    smoothing: str | float | None = None,
    bias_correction: bool = True,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    functions: Path | Sequence[Path] = (),
) -> Engine:
    """Compiles an ONNX file. Each option means what it does for `truexec build`.

    `calibration` is as for `quantize`. It gives "int8" and "fp8" their scales, and shows which tensors "fp16"
    cannot hold. With it and `max_error`, the precision "best" is the fastest within that error.
    """
    if isinstance(calibration, Iterator):
        # A build reads them more than once, and a generator may fill the same arrays each time.
        calibration = list(map(deepcopy, calibration))
    settings = _settings(
        calibration,
        precision=precision,
        pad=bool(pad),
        skip_padding=bool(skip_padding),
        pins=[f"{name}={pinned}" for name, pinned in (pins or {}).items()],
        architecture=architecture,
        memory_limit=memory_limit,
        max_error=max_error,
        synthetic_scales=bool(synthetic_scales),
        calibrator=calibrator,
        smoothing=smoothing,
        no_bias_correction=not bias_correction,
        include=_names(include),
        exclude=_names(exclude),
        functions=_paths(functions),
    )
    request = {
        "settings": settings,
        "shapes": _shapes(shapes),
        "dims": {name: _count(f"the size of `{name}`", size) for name, size in (dims or {}).items()},
        "inputs": _tensors.borrow(inputs),
        "min_shapes": _shapes(min_shapes),
        "max_shapes": _shapes(max_shapes),
        "prepare": [_shapes(one) for one in ([prepare] if isinstance(prepare, str | Mapping) else prepare)],
    }
    return Engine(_native.build(model, device, request))


def load(path: Path, *, device: str = "auto") -> Engine:
    """Loads an engine's file."""
    return Engine(_native.load(path, device))


def quantize(
    model: Path,
    output: Path,
    calibration: Samples | None = None,
    *,
    precision: str = "int8",
    block_size: int = 32,
    device: str = "auto",
    calibrator: str | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    functions: Path | Sequence[Path] = (),
) -> dict[str, Any]:
    """Writes a standard Q/DQ model, and returns the layers that are `quantized` or `in_float`, and `notes`.

    `calibration` names files of samples as `--calib` does, or holds all samples of each input as an
    .npz does, or yields each inference's host inputs. The precision "int4" packs only weights, in blocks of
    `block_size`, and can do with `None`.
    """
    int4_block_size = _count("block_size", block_size) if precision == "int4" else None
    settings = _settings(
        calibration,
        precision=precision if int4_block_size is None else None,
        calibrator=calibrator,
        include=_names(include),
        exclude=_names(exclude),
        functions=_paths(functions),
    )
    layers, notes = _native.quantize(model, output, device, settings, int4_block_size)
    quantized = [name for name, reason in layers if reason is None]
    return {
        "quantized": quantized,
        "in_float": {name: reason for name, reason in layers if reason},
        "notes": notes,
    }


_PROVIDER = "TruexecExecutionProvider"
_registering = threading.Lock()


def register_with_onnxruntime() -> None:
    """Lets sessions of ONNX Runtime list "TruexecExecutionProvider" among their providers.

    Its options are those of `truexec build`, as text. Any wheel of onnxruntime 1.27 or later will do, and
    calling this again does nothing.
    """
    try:
        import onnxruntime
    except ImportError as missing:
        raise Error("ONNX Runtime is not installed; run `pip install onnxruntime`") from missing
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 27):
        raise Error(f"truexec needs ONNX Runtime 1.27 or later, and this is {onnxruntime.__version__}")
    with _registering:
        if all(device.ep_name != _PROVIDER for device in onnxruntime.get_ep_devices()):
            onnxruntime.register_execution_provider_library(_PROVIDER, _native.__file__)
