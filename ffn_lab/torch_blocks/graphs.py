"""A module's graph from `torch.export`, in the operations of the table, or why it has none."""

import contextlib
import functools
import inspect
import io
import logging
import re
import traceback
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx import GraphModule, Node
from torch.fx.experimental import symbolic_shapes

from ffn_lab.backend import notes, torch_private
from ffn_lab.backend.sharing import Shared, is_a_shape
from ffn_lab.backend.tensors import Shape
from ffn_lab.errors import TranslationError, first_line
from ffn_lab.system import plugins
from ffn_lab.system.plugins import Line
from ffn_lab.torch_blocks import attention, functions, operations, tensors

_ATEN = torch.ops.aten
_EXAMPLES, _TOKENS = 4, 16  # Where their numbers are unknown.
_OF_NO_EFFECT = ("device", "layout", "pin_memory", "memory_format", "dtype")
_DEVICES = ("cpu", "cuda")  # Code that was written for a GPU names that in its autocast.
_KEPT = 256
# A program without its weights: its graph, its signature, and the constants that lowering added.
_Lowered = tuple[GraphModule, ExportGraphSignature, dict[str, torch.Tensor]]
_LOWERED: dict[str, _Lowered] = {}  # By the graph as it was traced, the latest last.
_ON_DATA = "Write it with torch.where, masks or topk, so that all inputs take the same steps"
_FOR_EXPERTS = """
A loop that gives each expert only its own tokens cannot be compiled. Give each expert all tokens:
    top, chosen = scores.topk(k)
    gates = torch.zeros_like(scores).scatter(-1, chosen, top)
    y = sum(gates[..., i, None] * expert(x) for i, expert in enumerate(self.experts))
Then add a method active_parameters(), as examples/torch_mixture.py does."""


class Call(NamedTuple):
    """What a graph is made for. It suits any size of an axis that is None."""

    method: str  # forward, or a residual rule's read or write.
    shapes: tuple[Shape, ...]  # Of its arguments.
    result: Shape
    training: bool
    with_tokens: bool = False
    shared: Shared | None = None  # The shapes in it, if the method takes it.
    context: int | None = None  # The most tokens, if the module was told that.


class Step(NamedTuple):
    node: Node
    key: str  # In the table.
    options: dict[str, object]
    line: Line | None
    is_backward: bool  # Whether only the gradients of an `autograd.Function` need it.
    in_float32: bool  # Whether autocast is off for it.


class Graph(NamedTuple):
    inputs: list[Node]  # The arguments, any tokens, and the tensors in `shared`.
    tensors: dict[Node, torch.Tensor]  # The module's own, and other constants.
    steps: list[Step]
    output: Node
    logged: list[tuple[str, Node]]  # From `log_value`.
    losses: list[Node]  # From `add_loss`.
    shared: Shared  # As it is left, with nodes for its tensors.
    updates: list[tuple[torch.Tensor, Node]]  # A buffer, and its next value.
    # Why it lacks the backward of an `autograd.Function`. Then it can be scored, but not trained.
    lost: TranslationError | None = None


def example_shape(shape: Shape, context: int | None = None) -> Shape:
    # A mask that is cut to its own full length would tie the graph to that length.
    tokens = min(_TOKENS, max(2, context - 1)) if context else _TOKENS
    return tuple(size or (tokens if axis else _EXAMPLES) for axis, size in enumerate(shape))


def export(module: torch.nn.Module, call: Call) -> Graph:
    try:
        with functions.traced(with_backward=True):
            return _export(module, call)
    except TranslationError as error:
        with functions.traced(with_backward=False):
            return _export(module, call)._replace(lost=error)


def is_a_node(value: object) -> bool:
    return isinstance(value, Node)


def _export(module: torch.nn.Module, call: Call) -> Graph:
    kinds = [(shape, "float32") for shape in call.shapes]
    kinds += [(call.shapes[0][:-1], "int64")] if call.with_tokens else []
    kinds += [(like.shape, like.dtype) for like in (call.shared or Shared()).each(is_a_shape)]
    shapes = [shape for shape, _ in kinds]
    inputs = [tensors.zeros(example_shape(shape, call.context), dtype) for shape, dtype in kinds]
    sizes = torch.export.ShapesCollection()
    for tensor, shape in zip(inputs, shapes, strict=True):
        sizes[tensor] = {at: torch.export.Dim.AUTO for at, n in enumerate(shape) if n is None}
    left = Shared()
    with (
        _quietly(),
        notes.taking(notes.Notes()) as noted,
        _restoring_attributes(module),
        torch.enable_grad(),
        torch.fx.traceback.preserve_node_meta(),
        torch_private.without_special_sizes(),
        torch.backends.opt_einsum.flags(enabled=False),  # It would fix the sizes, to plan by them.
    ):
        try:
            traced = torch.export.export(
                _on_a_list(module.train(call.training), call, noted, left),
                (inputs,),
                dynamic_shapes=sizes if any(None in shape for shape in shapes) else None,
            )
            _check_any_size(module, traced, shapes, call.context)
            program = _lowered(traced)
        except symbolic_shapes.GuardOnDataDependentSymNode as error:
            cause = f"its control flow or a shape depends on the data. {_ON_DATA}"
            raise refusal(module, cause, line_of(error)) from error
        except TranslationError:
            raise
        except Exception as error:
            cause = f"torch.export fails with {type(error).__name__}: {first_line(error)}"
            if "HigherOrderOp" in cause:
                cause = f"torch.cond and its like are control flow on the data. {_ON_DATA}"
            if isinstance(error, AttributeError) and call.method == "write":
                cause += ". Pass a tensor from read to write through the argument `shared`"
            if "fake tensor" in cause:
                cause = (
                    "a cache outside the module keeps a tensor, or a backward calls autograd "
                    "itself. Use register_buffer, or torch.utils.checkpoint"
                )
            raise refusal(module, cause, line_of(error)) from error
    return _read(module, program, traced.state_dict | traced.constants, noted, left)


def _on_a_list(
    module: torch.nn.Module, call: Call, noted: notes.Notes, left: Shared
) -> torch.nn.Module:
    """Its output is followed by the logged values, the losses and what is `left` in `shared`."""

    class OnAList(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.module = module

        def forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
            given = iter([x.clone() for x in inputs])  # A leaf could not be changed in place.
            arguments = [next(given) for _ in call.shapes]
            options: dict[str, Any] = {"tokens": next(given)} if call.with_tokens else {}
            if call.shared is not None:
                options["shared"] = call.shared.with_each(is_a_shape, lambda _: next(given))
            with _watched():
                y = tensors.method_of(module, call.method)(*arguments, **options)
            _check_output(module, call, y)
            left.update(options.get("shared", {}))
            others = [*(value for _, value in noted.values), *noted.losses]
            return [y, *map(torch.as_tensor, others), *left.each(torch.is_tensor)]

    return OnAList()


def _check_output(module: torch.nn.Module, call: Call, y: Any) -> None:
    if not isinstance(y, torch.Tensor):
        cause = f"{call.method} returns a {type(y).__name__}, and not one tensor"
        raise refusal(module, f"{cause}. Give an auxiliary loss to ffn_lab.layers.add_loss")
    pairs = zip(call.result, y.shape, strict=False)
    if y.ndim != len(call.result) or any(size and size != found for size, found in pairs):
        shapes = example_shape(call.shapes[0]), tuple(y.shape), example_shape(call.result)
        cause = "{} turns an input of shape {} into {}, and not {}".format(call.method, *shapes)
        raise refusal(module, cause)


def refusal(module: torch.nn.Module, cause: str, line: Line | None = None) -> TranslationError:
    """Where no one line is at fault, it points at `forward`."""
    is_a_mixture = any("expert" in name.lower() for name in (*vars(module), *tensors.of(module)))
    is_a_mixture |= any(isinstance(part, torch.nn.ModuleList) for part in module.modules())
    return TranslationError(
        f"The lab cannot translate {type(module).__name__} from PyTorch: {cause}."
        + plugins.pointing_at(line or tensors.start_of(type(module)))
        + (_FOR_EXPERTS if is_a_mixture and _ON_DATA in cause else "")
    )


def line_of(error: BaseException) -> Line | None:
    """The plug-in's. If it only registers a library's class, that class's own line."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    own = (frame for frame in frames if frame.name in (*tensors.METHODS, "__init__"))
    outside = (frame for frame in own if not frame.filename.startswith(torch.__path__[0]))
    return plugins.line_of(error) or next(((f.filename, f.lineno) for f in outside), None)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch prints the half-made graph when it fails, and warns of its own deprecations."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


@contextlib.contextmanager
def _restoring_attributes(module: torch.nn.Module) -> Iterator[None]:
    """Export leaves its stand-in tensors in the attributes that the module's code sets."""
    before = [(part, dict(vars(part))) for part in module.modules()]
    try:
        yield
    finally:
        for part, values in before:
            for name in vars(part).keys() - values.keys():
                delattr(part, name)
            vars(part).update({k: values[k] for k, v in vars(part).items() if torch.is_tensor(v)})


class _Watching(torch.overrides.TorchFunctionMode):
    """Notes each operation's line and autocast, and gives `.data` and `no_grad` their meaning."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (kwargs or {}).get("generator"):
            raise NotImplementedError("a torch.Generator is not in the lab's table. Leave it out")
        in_float32 = not all(map(torch.is_autocast_enabled, _DEVICES))
        with torch.fx.traceback.annotate({"line": plugins.running(), "in_float32": in_float32}):
            if function == torch.Tensor.data.__get__:
                return args[0].detach()
            if function == torch.Tensor.data.__set__:
                return args[0].detach().copy_(args[1].detach())
            if torch.is_grad_enabled() or function is torch.autograd.grad:
                return function(*args, **kwargs or {})
            # Export forgets `torch.no_grad()`. The first argument may be written to.
            result = function(*args[:1], *_detached(args[1:]), **_detached(kwargs or {}))
            return result if args and result is args[0] else _detached(result)


def _detached(tree: Any) -> Any:
    return torch_private.with_tensors(lambda t: t.detach() if t.is_floating_point() else t, tree)


@contextlib.contextmanager
def _watched() -> Iterator[None]:
    """Only in the module's code, and not in export's own work."""
    with contextlib.ExitStack() as mode:
        for device in _DEVICES:
            mode.enter_context(_as_under_autocast(device))
        mode.enter_context(_Watching())
        yield


@contextlib.contextmanager
def _as_under_autocast(device: str) -> Iterator[None]:
    """To float32, so that it casts nothing. Code may turn autocast off only if it finds it on."""
    was_on, dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, True)
    torch.set_autocast_dtype(device, torch.float32)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, was_on)
        torch.set_autocast_dtype(device, dtype)


def _check_any_size(
    module: torch.nn.Module, traced: ExportedProgram, shapes: list[Shape], context: int | None
) -> None:
    names = traced.graph_signature.user_inputs
    found = [node.meta["val"].shape for node in traced.graph.nodes if node.name in names]
    by_axis: dict[int, list[Any]] = {}  # Of the examples, and of the tokens.
    for shape, sizes in zip(shapes, found, strict=True):
        for axis in (axis for axis, size in enumerate(shape) if size is None):
            by_axis.setdefault(min(axis, 1), []).append(sizes[axis])
    limits = [context if axis else None for axis in by_axis]
    if by_axis and not torch_private.holds_for_any([*by_axis.values()], limits):
        raise refusal(
            module,
            "its steps depend on the number of examples or tokens, so no one graph serves inputs "
            "of any size, as a SavedModel needs. Use --format=torch, or call the model on inputs "
            "of a known shape",
        )


def _lowered(traced: ExportedProgram) -> _Lowered:
    """Lowering takes six times as long as tracing, and most layers of a model have one graph."""
    parts = [part for part in traced.graph_module.modules() if isinstance(part, GraphModule)]
    nodes = [node for part in parts for node in part.graph.nodes]
    for node in nodes:  # PyTorch's own notes can contradict each other when it lowers the graph.
        node.meta["custom"] = {k: v for k, v in node.meta.get("custom", {}).items() if k[0] != "_"}
    facts = [[node.meta.get(key) for key in ("val", "stack_trace", "custom")] for node in nodes]
    key = repr(([part.code for part in parts], facts, traced.graph_signature))
    if key not in _LOWERED:
        for region in parts[1:]:  # Called as they are, their operations would lose our notes.
            region.forward = torch.fx.Interpreter(region).run
        lowered = traced.run_decompositions(dict(_decompositions()))
        added = {k: v for k, v in lowered.constants.items() if k not in traced.constants}
        _LOWERED[key] = lowered.graph_module, lowered.graph_signature, added
        if len(_LOWERED) > _KEPT:
            del _LOWERED[next(iter(_LOWERED))]
    return _LOWERED[key]


@functools.cache
def _decompositions() -> dict[Any, Any]:
    """PyTorch's own rules for all that the table lacks."""
    rules = torch.export.default_decompositions().materialize()
    rules = {operation: rule for operation, rule in rules.items() if not _key(operation)}
    return rules | {
        _ATEN.native_dropout.default: _dropout,
        _ATEN.scaled_dot_product_attention.default: attention.lowered,
    }


def _dropout(x: torch.Tensor, rate: float, training: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """With the one draw that PyTorch makes on a CPU, so that the two can be compared."""
    if not training or rate in (0, 1):
        return x * (1 - rate if training else 1), x == x
    kept = _ATEN.bernoulli.p(x, 1 - rate)
    return x * kept / (1 - rate), kept.bool()


def _name(operation: Any) -> str:
    if hasattr(operation, "overloadpacket"):
        return str(operation).removeprefix("aten.")
    is_operator = operation.__module__ == "_operator"
    return ("operator." if is_operator else "") + operation.__name__


def _key(operation: Any) -> str | None:
    name = _name(operation)
    return next((key for key in (name, name.partition(".")[0]) if key in operations.TABLE), None)


def _read(
    module: torch.nn.Module,
    program: _Lowered,
    held: dict[str, Any],
    noted: notes.Notes,
    left: Shared,
) -> Graph:
    """`held` are this module's tensors. The program may have been lowered for another layer's."""
    graph, signature, held = program[0].graph, program[1], program[2] | held
    nodes = {node.name: node for node in graph.nodes}
    for result, name in signature.parameters_to_mutate.items():
        name = name.removeprefix("module.")
        cause = f"forward changes the parameter {name} in place. Use a function of it instead"
        raise refusal(module, cause, _line(nodes[result]))
    for name, tensor in held.items():
        if not torch.is_tensor(tensor) or tensor.is_complex() or tensor.dtype is torch.bfloat16:
            kind = tensor.dtype if torch.is_tensor(tensor) else type(tensor).__name__
            name = name.removeprefix("module.")
            raise refusal(module, f"it holds a {kind}, {name}, which the lab cannot store")
    results = graph.output_node().args[0]
    pairs = list(zip(signature.output_specs, results, strict=True))
    outputs = (node for spec, node in pairs if spec.kind.name == "USER_OUTPUT")
    calls = (node for node in nodes.values() if node.op == "call_function")
    forward = _of_the_forward_pass(program[0])
    steps = [_step(module, node, node not in forward) for node in calls if _is_needed(node)]
    for step in steps:
        if step.key == functions.GRADIENT and not step.is_backward:
            raise refusal(module, "a backward changes a buffer. Do that in forward", step.line)
        if step.key in operations.DRAWS and step.is_backward:
            raise refusal(
                module, "a backward draws random numbers. Draw them in forward", step.line
            )
    return Graph(
        inputs=[nodes[name] for name in signature.user_inputs],
        tensors={nodes[s.arg.name]: held[s.target] for s in signature.input_specs if s.target},
        steps=steps,
        output=next(outputs),
        logged=[(name, next(outputs)) for name, _ in noted.values],
        losses=[next(outputs) for _ in noted.losses],
        shared=left.with_each(torch.is_tensor, lambda _: next(outputs)),
        updates=[(held[s.target], node) for s, node in pairs if s.kind.name == "BUFFER_MUTATION"],
    )


def _of_the_forward_pass(graph: GraphModule) -> set[Node]:
    """All but what only the gradients of an `autograd.Function` need."""
    nodes = [*graph.graph.nodes]
    found = {graph.graph.output_node()}
    for node in reversed(nodes):
        if node in found:
            is_tie = str(node.target) == functions.WITH_BACKWARD
            found.update(node.args[0] if is_tie else node.all_input_nodes)
    return found


def _is_needed(node: Node) -> bool:
    """Assertions give no value. One on the sizes is kept, and so refused, since it has no entry."""
    return bool(node.users) or _name(node.target).startswith("_assert_scalar")


def _line(node: Node) -> Line | None:
    frames = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    lines: list[Line] = [(file, int(number)) for file, number in frames]
    return node.meta.get("custom", {}).get("line") or (lines[-1] if lines else None)


def _step(module: torch.nn.Module, node: Node, is_backward: bool) -> Step:
    name, key, line = _name(node.target).partition(".")[0], _key(node.target), _line(node)
    facts = line, is_backward, node.meta.get("custom", {}).get("in_float32", False)
    if str(node.target) in (functions.GRADIENT, functions.WITH_BACKWARD):
        return Step(node, str(node.target), {}, *facts)
    if symbolic_shapes.free_unbacked_symbols(node.meta.get("val")):
        cause = f"the operation aten.{name} gives a size or a number that depends on the data"
        raise refusal(module, f"{cause}. {_ON_DATA}", line)
    advice = "Write it with other operations, or write it in Keras"
    if key is None:
        written = str(node.meta.get("original_aten") or node.target).removesuffix(".default")
        raise refusal(module, f"the operation {written} is not in its table. {advice}", line)
    for place, argument in operations.LACKING.get(key, {}).items():
        if any(value is not None and value is not False for value in node.args[place : place + 1]):
            cause = f"the operation aten.{name} is not in its table with {argument}. {advice}"
            raise refusal(module, cause, line)
    options = {k: v for k, v in node.kwargs.items() if k not in _OF_NO_EFFECT}
    try:
        inspect.signature(operations.TABLE[key]).bind_partial(*node.args, **options)
    except TypeError:
        cause = f"the operation {node.target} is not in its table with these arguments. {advice}"
        raise refusal(module, cause, line) from None
    return Step(node, key, options, *facts)
