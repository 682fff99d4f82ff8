"""The Keras layer that stands in for a user's `torch.nn.Module`.

It exports the module anew for each shape and mode, so that no branch on a size is frozen.
"""

import contextlib
import inspect
import random
import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf
import torch
from keras import ops
from torch.fx import Node

from ffn_lab.backend import keras_private, notes, sharing
from ffn_lab.backend.sharing import Shared, is_a_shape
from ffn_lab.backend.tensors import Shape, Tensor
from ffn_lab.errors import InputError, TranslationError, first_line
from ffn_lab.system import plugins
from ffn_lab.system.names import WORDS, names_a_router
from ffn_lab.torch_blocks import graphs, operations, running, tensors
from ffn_lab.torch_blocks.graphs import Call, Graph, Step

_SIZES = {"block": ("width", "hidden"), "activation": ()}  # The other kinds get the width alone.
_OF_KERAS = ("name", "dtype", "trainable")
_NORMS = torch.nn.LayerNorm | torch.nn.GroupNorm | torch.nn.BatchNorm1d | torch.nn.BatchNorm2d


def layer_class(module_class: type[torch.nn.Module], kind: str = "block") -> type[keras.Layer]:
    """Its constructor names what the module's does after the sizes, so it is offered the same."""
    signature, sizes = inspect.signature(module_class.__init__), _SIZES.get(kind, ("width",))
    made = f"The lab makes a PyTorch {WORDS[kind]} as {module_class.__name__}({', '.join(sizes)})"
    if module_class.__init__ is torch.nn.Module.__init__ and kind != "block":
        sizes = ()  # A part without weights needs no constructor.
    try:
        signature.bind_partial("self", *sizes)
    except TypeError:
        raise TypeError(
            f"{made}. Give it such a constructor, or register a subclass that has one."
        ) from None

    second = [*signature.parameters][2:3]
    if "hidden" in sizes and re.search("mult|ratio|expan|factor|drop", "".join(second)):
        raise TypeError(
            f"{made}, so {second[0]} would get the number of hidden units. Register a subclass "
            "that takes it."
        )

    def constructor(self: TorchBlock, **kwargs: Any) -> None:
        TorchBlock.__init__(self, **kwargs)

    first, last = inspect.signature(constructor).parameters.values()
    theirs = [*signature.parameters.values()][1 + len(sizes) :]
    names = dict.fromkeys([*sizes[1:], *(p.name for p in theirs if "VAR" not in p.kind.name)])
    named = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    constructor.__signature__ = inspect.Signature([first, *named, last])  # type: ignore[attr-defined]
    methods = ("read", "write") if kind == "residual" else ("forward",)
    asked = {m: [*inspect.signature(getattr(module_class, m)).parameters][2:] for m in methods}
    members = {
        "__init__": constructor,
        "__module__": module_class.__module__,
        "module_class": module_class,
        "kind": kind,
        "sizes": sizes,
        "wants_tokens": "tokens" in asked.get("forward", ()),
        "wants_shared": tuple(method for method in methods if "shared" in asked[method]),
    }
    return type(module_class.__name__, (TorchRule if kind == "residual" else TorchBlock,), members)


class _Given(keras.Initializer):
    """The module's own first values. The lab draws a matrix again if it has PyTorch's default."""

    def __init__(self, tensor: torch.Tensor, is_pytorchs_default: bool = False) -> None:
        self.tensor, self.is_pytorchs_default = tensor, is_pytorchs_default

    def __call__(self, shape: Shape, dtype: Any = None) -> Tensor:
        return ops.convert_to_tensor(self.tensor.detach().numpy().copy(), dtype)

    def get_config(self) -> dict[str, Any]:
        return {}


class _Source:
    """A module, its graphs and our weights for its tensors. Keras would look into a plain dict."""

    def __init__(self, module: torch.nn.Module, shape: Shape) -> None:
        self.module = module
        self.tensors = tensors.of(module)
        self.weights: dict[int, keras.Variable] = {}  # By the tensors' ids.
        self.denses: dict[tuple[int, ...], keras.layers.Dense] = {}  # By a weight's and a bias's.
        self.routers = {id(t) for name, t in self.tensors.items() if names_a_router(name)}
        self._graphs: dict[str, Graph] = {}
        self.first_shape = shape
        self.first_shared = Shared()  # The shapes that go with that one.
        self.adds_tokens = False
        self.draw: Callable[..., Tensor] | None = None  # A check gives it PyTorch's own draws.

    def graph(self, call: Call, positions: object) -> Graph:
        shapes = (call.shared or Shared()).with_each(is_a_shape, lambda x: (x.shape, x.dtype))
        if (key := repr((call._replace(shared=shapes), positions))) not in self._graphs:
            self._graphs[key] = graphs.export(self.module, call)
        return self._graphs[key]

    def lost(self) -> list[TranslationError]:
        """Why any of its graphs so far has no backward for an `autograd.Function`."""
        return [graph.lost for graph in self._graphs.values() if graph.lost]

    def is_kernel(self, tensor: torch.Tensor) -> bool:
        """Then our weight is its transpose."""
        return any(id(tensor) == weight for weight, _ in self.denses)


class TorchBlock(keras.layers.Layer):
    """It has a weight for each of the module's tensors, and runs the module's exported graph.

    A linear map is a Dense layer, so the probes know it.
    """

    module_class: ClassVar[type[torch.nn.Module]]
    kind: ClassVar[str]
    sizes: ClassVar[tuple[str, ...]]  # Those that the module's constructor gets first.
    wants_tokens: ClassVar[bool]
    wants_shared: ClassVar[tuple[str, ...]]  # The methods that do.

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{key: kwargs.pop(key) for key in _OF_KERAS if key in kwargs})
        self.hidden = kwargs.pop("hidden") if "hidden" in self.sizes else None
        self._context = kwargs.get("context") if self.kind == "token_mixing" else None
        self.arguments = lambda: kwargs  # As an attribute, Keras would wrap it and its lists.

    def build(self, input_shape: Shape) -> None:
        with tensors.noting_defaults() as drawn:
            module = self.new_module(input_shape[-1])
        defaults = tensors.left_as_drawn(module, drawn)
        for name, tensor in module.named_parameters():
            if name.endswith("bias") and id(tensor) in defaults:
                tensor.data.zero_()  # As the rivals' biases start.
        self.source = source = _Source(module, graphs.example_shape(input_shape, self._context))
        both = self._first_graphs()
        names = {id(tensor): name for name, tensor in reversed(source.tensors.items())}
        self.linears: list[keras.layers.Dense] = []
        for graph in both:
            for step in (step for step in graph.steps if not step.is_backward):
                self._add_dense(*_linear_tensors(graph, step), names, defaults)
        shifts = {id(part.bias) for part in module.modules() if isinstance(part, _NORMS)}
        for name, tensor in source.tensors.items():
            if id(tensor) not in source.weights:
                source.weights[id(tensor)] = self.add_weight(
                    tuple(tensor.shape),
                    _Given(tensor, id(tensor) in defaults),
                    tensors.dtype_of(tensor),
                    trainable=tensors.is_trained(tensor),
                    autocast=False,
                    # The lab knows a norm's shift, which is no bias of the block, by Keras's name.
                    name=name.removesuffix("bias") + "beta" if id(tensor) in shifts else name,
                )
        routers = {id(weight) for weight, *role in self.weight_roles() if role[:1] == ["router"]}
        source.routers |= {key for key, weight in source.weights.items() if id(weight) in routers}
        if any(step.key in operations.DRAWS for graph in both for step in graph.steps):
            self.seeds = keras.random.SeedGenerator()

    def _first_graphs(self) -> list[Graph]:
        source, shape = self.source, self.source.first_shape
        # A transformer's block may count on an axis of tokens, so it gets one where it takes one.
        if len(shape) == 2 and self.kind != "activation":
            with contextlib.suppress(TranslationError):
                found = self._outlined("forward", [widened := (shape[0], 1, shape[1])], widened)
                source.first_shape, source.adds_tokens = widened, True
                return found
        return self._outlined("forward", [shape], shape)

    def _outlined(self, method: str, shapes: list[Shape], result: Shape) -> list[Graph]:
        """Its graphs in both modes. What it leaves in `shared` is noted for the later layers."""

        def concrete(shape: Shape, dtype: str) -> keras.KerasTensor:
            return keras.KerasTensor(graphs.example_shape(shape, self._context), dtype)

        def like(node: Node) -> keras.KerasTensor:
            return concrete(tuple(node.meta["val"].shape), tensors.dtype_of(node.meta["val"]))

        with self._offered(method) as shared:
            given = shared.with_each(is_a_shape, lambda x: concrete(x.shape, x.dtype))
            if (method,) == self.wants_shared[:1]:
                self.source.first_shared = given
            found = [self._graph(method, shapes, result, mode, given) for mode in (False, True)]
            shared.clear()
            shared.update(found[0].shared.with_each(graphs.is_a_node, like))
        return found

    def _offered(self, method: str, x: Tensor = None) -> contextlib.AbstractContextManager[Shared]:
        if method in self.wants_shared:
            return sharing.offered(self, method, x)
        return contextlib.nullcontext(Shared())

    def _graph(
        self, method: str, shapes: list[Shape], result: Shape, training: bool, shared: Shared
    ) -> Graph:
        given = shared if method in self.wants_shared else None
        call = Call(
            method, tuple(shapes), result, training, self.wants_tokens, given, self._context
        )
        rotary = getattr(self, "models_rotary", None)  # A loaded layer gets it after its build.
        with self._as_caller():
            return self.source.graph(call, rotary and (rotary.base, rotary.stretch))

    def _as_caller(self) -> contextlib.AbstractContextManager[object]:
        """So that `rotate` finds this layer."""
        return keras.name_scope(self.name, caller=self)

    def new_module(self, width: int) -> torch.nn.Module:
        """The builder has seeded `random` from the run's seed and the layer's place."""
        sizes = [width, self.hidden][: len(self.sizes)]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(random.getrandbits(63))
            try:
                return self.module_class(*sizes, **self.arguments()).float().cpu()
            except Exception as error:
                given = [*sizes, *(f"{k}={v!r}" for k, v in self.arguments().items())]
                raise InputError(
                    f"{self.module_class.__name__}({', '.join(map(str, given))}) cannot be made: "
                    f"{first_line(error)}." + plugins.pointing_at(graphs.line_of(error))
                ) from error

    def _add_dense(self, weight: Any, bias: Any, names: dict[int, str], defaults: set[int]) -> None:
        held = [weight] if bias is None else [weight, bias]
        is_free = all(tensors.is_trained(t) and id(t) not in self.source.weights for t in held)
        if not is_free or [t.ndim for t in held] not in ([2], [2, 1]):
            return
        dense = keras.layers.Dense(
            weight.shape[0],
            use_bias=bias is not None,
            kernel_initializer=_Given(weight.T, id(weight) in defaults),
            bias_initializer=_Given(bias),
            name=names[id(weight)].removesuffix(".weight"),
            dtype=self.dtype_policy,
        )
        dense.build((None, weight.shape[1]))
        self.linears.append(dense)
        self.source.denses[id(weight), id(bias)] = dense
        self.source.weights.update(zip(map(id, held), dense.weights, strict=True))

    @property
    def down(self) -> keras.layers.Dense | None:
        """The last linear map that it applies."""
        return self.linears[-1] if self.built and self.linears else None

    def call(self, x: Tensor, tokens: Tensor = None, training: bool | None = None) -> Tensor:
        is_expanded = self.source.adds_tokens and len(x.shape) == 2
        x = ops.expand_dims(x, 1) if is_expanded else x
        y = self._translated("forward", [x], tuple(x.shape), training, tokens)
        return ops.squeeze(y, 1) if is_expanded else y

    def in_pytorch(
        self, module: torch.nn.Module, x: torch.Tensor, ids: torch.Tensor, shared: Shared
    ) -> torch.Tensor:
        """What `call` computes, by this copy of the module itself."""
        options = {"tokens": ids} if self.wants_tokens else {}
        with self._as_caller():
            return module(x, **options, **self._sharing("forward", shared))

    def _sharing(self, method: str, shared: Shared) -> dict[str, Shared]:
        return {"shared": shared} if method in self.wants_shared else {}

    def _translated(
        self, method: str, inputs: list[Tensor], result: Shape, training: Any, tokens: Tensor = None
    ) -> Tensor:
        with self._offered(method, inputs[0]) as shared:
            shapes = [tuple(x.shape) for x in inputs]
            graph = self._graph(method, shapes, result, bool(training), shared.outlined())
            given = [*inputs, *[tokens][: self.wants_tokens], *shared.each(ops.is_tensor)]
            values = self._run(graph, dict(zip(graph.inputs, given, strict=True)))
            shared.clear()
            shared.update(graph.shared.with_each(graphs.is_a_node, values.__getitem__))
        return ops.cast(values[graph.output], self.compute_dtype)

    def _run(self, graph: Graph, given: dict[Node, Tensor]) -> dict[Node, Tensor]:
        source = self.source
        given |= {node: self.value_of(tensor) for node, tensor in graph.tensors.items()}
        of_routers = _from_these_alone(graph, source.routers)

        def precision_of(step: Step) -> str | None:
            is_exact = step.in_float32 or not of_routers.isdisjoint(step.node.all_input_nodes)
            return None if is_exact else str(self.compute_dtype)

        def dense_of(step: Step) -> keras.Layer | None:
            if step.is_backward or (precision_of(step) or "float32") != self.compute_dtype:
                return None
            return source.denses.get(tuple(map(id, _linear_tensors(graph, step))))

        draw = source.draw or (lambda function: function(self.seeds))
        values = running.run(graph, given, precision_of=precision_of, dense_of=dense_of, draw=draw)
        for buffer, node in graph.updates:
            source.weights[id(buffer)].assign(values[node])
        for name, node in graph.logged:
            notes.log_value(name, values[node])
        for node in graph.losses:
            self.add_loss(values[node])
        return values

    def value_of(self, tensor: torch.Tensor) -> Tensor:
        """What one of the module's tensors holds now, in PyTorch's layout."""
        if id(tensor) not in self.source.weights:  # It is written in `forward`, or is global.
            return ops.convert_to_tensor(tensor.detach().numpy(), tensors.dtype_of(tensor))
        with keras_private.without_autocast():
            value = tf.convert_to_tensor(self.source.weights[id(tensor)].value)
        return ops.transpose(value) if self.source.is_kernel(tensor) else value

    def as_module(self) -> torch.nn.Module:
        """A copy of the module, with today's values."""
        module = tensors.copied(self.source.module)
        for name, tensor in tensors.of(module).items():
            value = self.value_of(self.source.tensors.get(name, tensor))
            tensor.data = torch.from_numpy(np.array(value, order="C"))
        return module

    def state_dict(self) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """The module's, and those of its tensors that it leaves out."""
        held, state = tensors.of(module := self.as_module()), module.state_dict()
        return state, {
            name: held[name].detach() for name in self.source.tensors if name not in state
        }

    def weight_roles(self) -> list[Any]:
        return self._declared("weight_roles")

    def rate_factors(self) -> list[Any]:
        return self._declared("rate_factors")

    def active_parameters(self) -> Any:
        return getattr(self.source.module, "active_parameters", lambda: None)()

    def _declared(self, method: str) -> list[Any]:
        """An entry that names none of the module's tensors is left to be refused."""
        entries: Sequence[Any] = getattr(self.source.module, method, list)()
        return [(self.source.weights.get(id(tensor), tensor), *rest) for tensor, *rest in entries]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, object]:
        hidden = {"hidden": self.hidden} if self.hidden else {}
        return {**super().get_config(), **hidden, **self.arguments()}


class TorchRule(TorchBlock):
    """A residual rule has one graph to read the stream, and another to write it."""

    def _first_graphs(self) -> list[Graph]:
        self.streams = getattr(self.source.module, "streams", None)
        read = _one_stream(shape := self.source.first_shape)
        return self._outlined("read", [shape], read) + self._outlined("write", [shape, read], shape)

    def read(self, stream: Tensor, training: bool | None) -> Tensor:
        return self._translated("read", [stream], _one_stream(stream.shape), training)

    def write(self, stream: Tensor, output: Tensor, training: bool | None) -> Tensor:
        return self._translated("write", [stream, output], tuple(stream.shape), training)

    def in_pytorch(
        self, module: torch.nn.Module, x: torch.Tensor, ids: torch.Tensor, shared: Shared
    ) -> torch.Tensor:
        output = module.read(x.clone(), **self._sharing("read", shared)).tanh()
        return module.write(x, output.clone(), **self._sharing("write", shared))


def _one_stream(shape: Shape) -> Shape:
    return (*shape[:2], shape[-1])


def _from_these_alone(graph: Graph, tensors: set[int]) -> set[Node]:
    """The nodes that are computed from the tensors with these ids, and from no input."""
    found = {node for node, tensor in graph.tensors.items() if id(tensor) in tensors}
    varying = {*graph.inputs}
    for step in graph.steps if found else ():
        for known in (found, varying):
            if not known.isdisjoint(step.node.all_input_nodes):
                known.add(step.node)
    return found - varying


def _linear_tensors(graph: Graph, step: Step) -> tuple[Any, Any]:
    """The weight and the bias, if the step is a linear map. A computed one stays a node."""
    _, weight, bias = (*step.node.args, None)[:3] if step.key == "linear" else (None, None, None)
    return graph.tensors.get(weight, weight), graph.tensors.get(bias, bias)
