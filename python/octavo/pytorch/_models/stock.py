"""Whether a module is stock: whether a call of it would run only the code that its library shipped.

A fast path goes around a module's `forward`, so it must ask on each call. Whatever is not listed here is not stock.
"""

import copy
import inspect
import sys
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._bridge.native import FLOATS
from octavo.pytorch._models.known_families import FAMILIES, IN_PART, MULTIMODAL, Family
from octavo.pytorch._quantization.tensor import QUANTIZED
from octavo.pytorch._quantization.views import View


def uncompiled(module: nn.Module) -> nn.Module:
    """What `torch.compile` has wrapped, unless the wrapper has hooks of its own."""
    wrapped = type(module).__name__ == "OptimizedModule" and type(module).__module__.startswith("torch.")
    return module.get_submodule(_torch.COMPILED_CHILD) if wrapped and not _torch.has_call_hooks(module) else module


_TENSORS = (Tensor, nn.Parameter, *QUANTIZED, View, *_torch.TRACING_TENSORS)
_FUNCTIONAL = "torch.nn.functional"
_FSDP = "torch.distributed.fsdp."
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterDict)
_WRAPPERS = ("OptimizedModule", "FullyShardedDataParallel", "CheckpointWrapper", "OffloadWrapper")
_MASK_PARTS = ("causal_mask_function", "sliding_window_causal_mask_function", "find_packed_sequence_indices")
# The packages whose decorators leave a function's meaning alone. `kernels` is how Transformers swaps in equal kernels.
_DECORATORS = ("transformers.", "kernels.", "peft.")
# A family's classes, by the suffix of their names: their roles, and the functions of its file that they look up.
_MEMBERS = {
    "RMSNorm": ("norm", []),
    "MLP": ("mlp", []),
    "Attention": ("attention", ["apply_rotary_pos_emb"]),
    "DecoderLayer": ("layer", []),
    "RotaryEmbedding": ("rotary", []),
    "Model": ("stack", []),
    "ForCausalLM": ("language_model", []),
}
_METHODS = {"norm": "_norm", "attention": "expand_kv"}  # that the `forward` of Gemma's and of DeepSeek's calls
_FAMILY_OF_HOME = {family.home: family for family in FAMILIES + IN_PART}
_EXPERTS = "transformers.integrations.moe"
_EXPERTS_FORWARD = "use_experts_implementation.<locals>.wrapper.<locals>.forward"
# The functions of that file for each `experts_implementation`, and those that they call.
_EXPERTS_FUNCTIONS = {name: f"{name}_experts_forward" for name in ("auto", "batched_mm", "grouped_mm", "sonicmoe")}
_EXPERTS_FUNCTIONS["deepgemm"] = "deepgemm_bf16_experts_forward"
_EXPERTS_PARTS = ("_batched_linear", "_grouped_linear", "batched_mm_experts_forward", "grouped_mm_experts_forward")
_GATES = {
    "default": (_EXPERTS, "_default_apply_gate"),
    "clamped": ("transformers.models.gpt_oss.modeling_gpt_oss", "GptOssExperts._apply_gate"),
}
_ROUTER_FUNCTIONS = [(_FUNCTIONAL, "linear"), (_FUNCTIONAL, "softmax"), ("torch", "topk")]
_ROUTERS_KNOWN_SINCE = (5, 17)  # earlier releases share the work otherwise between a router and its block

# Each known class, by its module and name: its role, and the functions that its `forward` looks up when it runs.
_KNOWN: dict[tuple[str, str], tuple[str, list[tuple[str, str]]]] = {
    ("torch.nn.modules.linear", "Linear"): ("linear", [(_FUNCTIONAL, "linear")]),
    ("torch.nn.modules.linear", "Identity"): ("tokenwise", []),
    ("torch.nn.modules.dropout", "Dropout"): ("tokenwise", []),
    ("torch.nn.modules.sparse", "Embedding"): ("tokenwise", []),
    ("torch.nn.modules.normalization", "LayerNorm"): ("norm", [(_FUNCTIONAL, "layer_norm")]),
    ("torch.nn.modules.normalization", "RMSNorm"): ("norm", [(_FUNCTIONAL, "rms_norm")]),
    ("torch.nn.modules.activation", "SiLU"): ("silu", [(_FUNCTIONAL, "silu")]),
    ("torch.nn.modules.activation", "ReLU"): ("relu", [(_FUNCTIONAL, "relu")]),
    ("transformers.activations", "SiLUActivation"): ("silu", [(_FUNCTIONAL, "silu")]),
    ("transformers.activations", "GELUTanh"): ("gelu_tanh", []),
    ("transformers.activations", "NewGELUActivation"): ("gelu_tanh", []),
    ("transformers.activations", "ReLUSquaredActivation"): ("squared_relu", [(_FUNCTIONAL, "relu")]),
    ("transformers.activations", "GELUActivation"): ("tokenwise", []),
    ("transformers.pytorch_utils", "Conv1D"): ("conv1d", []),
    ("peft.peft_model", "PeftModel"): ("adapted", []),
    ("peft.peft_model", "PeftModelForCausalLM"): ("adapted", []),
    ("peft.tuners.lora.model", "LoraModel"): ("adapted", []),
    ("peft.tuners.lora.layer", "Linear"): ("tokenwise", []),
    ("peft.tuners.lora.layer", "Embedding"): ("tokenwise", []),
    ("peft.tuners.lora.layer", "ParamWrapper"): ("tokenwise", []),
    ("peft.tuners.lora.dora", "DoraLinearLayer"): ("tokenwise", []),
    ("peft.utils.other", "ModulesToSaveWrapper"): ("tokenwise", []),
    ("peft.tuners.ia3.model", "IA3Model"): ("adapted", []),
    ("peft.tuners.ia3.layer", "Linear"): ("tokenwise", []),
    **{
        (f"transformers.models.{folder}.modeling_{folder}", prefix + suffix): ("multimodal", [])
        for folder, prefix in MULTIMODAL
        for suffix in ("Model", "ForConditionalGeneration")
    },
    **{(family.home, family.class_name("RMSNorm")): ("norm", []) for family in IN_PART},
    **{(family.home, family.scaled_embedding): ("tokenwise", []) for family in FAMILIES if family.scaled_embedding},
    **{
        (family.home, family.class_name(suffix)): (
            role,
            [(family.home, name) for name in functions + family.rope_functions * (role == "attention")],
        )
        for family in FAMILIES
        for suffix, (role, functions) in _MEMBERS.items()
    },
    **{
        (family.home, family.class_name(suffix)): (role, _ROUTER_FUNCTIONS * (role == "router"))
        for family in FAMILIES
        if family.mixture
        for suffix, role in ((family.mixture.block, "moe"), (family.mixture.router_class, "router"))
    },
}


def _origin(function: object) -> str:
    return str(getattr(function, "__globals__", {}).get("__name__"))


def is_defined_as(function: object, home: str, name: str, decorators: tuple[str, ...] = _DECORATORS) -> bool:
    """Whether it is the function of that name in that module. `functools.wraps` copies neither globals nor code."""
    if isinstance(function, nn.Module) and _origin(type(function).forward).startswith("kernels."):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")  # it makes modules of them
    if isinstance(function, BuiltinFunctionType):
        return home in (_FUNCTIONAL, "torch") and function.__name__ == name
    while isinstance(function, FunctionType):
        origin = _origin(function)
        if origin == home and function.__code__.co_qualname == name:
            return True
        function = getattr(function, "__wrapped__", None) if origin.startswith(decorators) else None
    return False


def is_of_transformers(function: object) -> bool:
    """Whether that library has defined it, and all that it wraps."""
    inner = getattr(function, "__wrapped__", None)
    return _origin(function).startswith("transformers.") and (inner is None or is_of_transformers(inner))


def _definer(kind: type) -> type:
    return next(base for base in kind.__mro__ if "forward" in vars(base))


class _Slot:
    """A place where a patch could go. It remembers the stock function, so that a check is one comparison."""

    def __init__(self, owner: object, attribute: str, home: str, name: str, decorators: tuple[str, ...]) -> None:
        self._owner, self._attribute = owner, attribute
        self._definition = (home, name, decorators)
        self._stock: object = False
        self.is_stock()

    def is_stock(self) -> bool:
        function = getattr(self._owner, self._attribute, None)
        if function is self._stock:
            return True
        if torch.compiler.is_compiling() or not is_defined_as(function, *self._definition):
            return False
        self._stock = function
        return True


def _uses_experts_interface(kind: Any) -> bool:
    """Transformers' quantized experts have interfaces of their own, and its first releases told less."""
    if not is_defined_as(kind.forward, _EXPERTS, _EXPERTS_FORWARD, ()):
        return False
    library = sys.modules[_EXPERTS]
    interface = inspect.getclosurevars(kind.forward).nonlocals.get("experts_interface")
    tells_its_gate = "has_gate" in inspect.signature(library.use_experts_implementation).parameters
    return tells_its_gate and interface is library.ALL_EXPERTS_FUNCTIONS


class Code:
    """What the `forward` of a known class runs."""

    def __init__(self, kind: type) -> None:
        if (kind.__module__, kind.__name__) not in _KNOWN:
            self._know_experts(kind)
            return
        self.role, functions = _KNOWN[kind.__module__, kind.__name__]
        self._slots = [_Slot(sys.modules[home], name, home, name, _DECORATORS) for home, name in functions]
        self.family = _FAMILY_OF_HOME.get(kind.__module__)
        if hasattr(kind, method := _METHODS.get(self.role, "")):
            self._slots.append(_Slot(kind, method, kind.__module__, f"{kind.__name__}.{method}", _DECORATORS))
        # Some releases compute the rotation under no_grad.
        self.add_forward(
            kind, kind, (*_DECORATORS, "torch.utils._contextlib") if self.role == "rotary" else _DECORATORS
        )

    def _know_experts(self, kind: Any) -> None:
        """Any class that uses Transformers' experts interface."""
        self.role, self.family, self.library = "experts", None, sys.modules[_EXPERTS]
        parts = [name for name in _EXPERTS_PARTS if hasattr(self.library, name)]
        self._slots = [_Slot(self.library, name, _EXPERTS, name, _DECORATORS) for name in parts]
        self._slots.append(_Slot(kind, "forward", _EXPERTS, _EXPERTS_FORWARD, ()))
        self.gates = {name: _Slot(kind, "_apply_gate", *place, _DECORATORS) for name, place in _GATES.items()}
        loop = inspect.unwrap(kind.forward)
        self.has_library_loop = _origin(loop).startswith("transformers.models.")
        self.loop_calls_gate = self.has_library_loop and "_apply_gate" in loop.__code__.co_names

    def add_forward(self, kind: type, source: type, decorators: tuple[str, ...]) -> None:
        definer = _definer(source)
        self._slots.append(_Slot(kind, "forward", definer.__module__, f"{definer.__name__}.forward", decorators))

    def is_stock(self) -> bool:
        for slot in self._slots:  # noqa: SIM110, since a generator would double the cost
            if not slot.is_stock():
                return False
        return True


_CODE: dict[type, Code] = {}


def code_of(kind: type) -> Code | None:
    """None for an unknown class. A compiled call knows only those that were asked about before."""
    code = _CODE.get(kind)
    if code is None and not torch.compiler.is_compiling() and _is_known(kind):
        code = _CODE[kind] = Code(kind)
    return code


def _is_known(kind: type) -> bool:
    entry = _KNOWN.get((kind.__module__, kind.__name__))
    if entry is None or entry[0] not in ("moe", "router"):
        return entry is not None
    return tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2])) >= _ROUTERS_KNOWN_SINCE


def learn_experts(kind: type) -> None:
    """Makes a class known if it uses Transformers' experts interface."""
    if kind not in _CODE and _uses_experts_interface(kind):
        _CODE[kind] = Code(kind)


def _has_library_gate(experts: Any) -> bool:
    """Most loops spell out their class's gate, and would not call another."""
    return "_apply_gate" not in experts.__dict__ and _origin(type(experts)._apply_gate).startswith("transformers.")


def has_library_experts(experts: Any, code: Code) -> bool:
    """Whether the interface would call one of Transformers' own functions. "eager" is the class's own loop."""
    name = experts.config._experts_implementation
    if name is None or name == "eager":
        return code.has_library_loop and (code.loop_calls_gate or _has_library_gate(experts))
    own = getattr(code.library, _EXPERTS_FUNCTIONS.get(name, ""), None)
    return own is not None and code.library.ALL_EXPERTS_FUNCTIONS.get(name) is own


def gate_of(experts: Any, code: Code) -> str | None:
    """Its key in `_GATES`, if each row of the experts passes only through stock code and `act_fn`."""
    if getattr(experts, "has_post_expert_norm", False) or "_apply_gate" in experts.__dict__:
        return None
    if not experts.has_gate:
        return "default"
    for name, slot in code.gates.items():
        if slot.is_stock():
            return name
    return None


def _runs_as_known(module: Any, code: Code) -> bool:
    if code.role == "experts" and not (has_library_experts(module, code) and gate_of(module, code)):
        return False
    return code.is_stock() and _METHODS.get(code.role, "") not in module.__dict__


def _checkpoints(call: object) -> bool:
    return is_defined_as(call, "transformers.modeling_layers", "GradientCheckpointingLayer.__call__")


def _is_idle(hook: Any, role: str) -> bool:
    """Whether it is one that Transformers or PEFT leaves on a model for good, and a fast path cannot disturb."""
    home, name = _origin(hook), getattr(hook, "__name__", "")
    if home.startswith(("transformers.", "peft.")) and name.startswith("make_inputs_require_grad"):
        return role == "tokenwise"  # which is always called
    if (home, name) != ("transformers.utils.output_capturing", "output_capturing_hook"):
        return False
    # `Decoder` gives no hidden states, and a fused stack gathers them itself. SDPA gives no attention weights.
    cell = dict(zip(hook.__code__.co_freevars, hook.__closure__, strict=True)).get("key")
    key = None if cell is None else cell.cell_contents
    # What goes around a router calls its hook.
    return role == "layer" or (role, key) in (("attention", "attentions"), ("router", "router_logits"))


def _hooks_are_idle(module: nn.Module, role: str) -> bool:
    hooks = None if torch.compiler.is_compiling() else _torch.only_forward_hooks(module)
    return hooks is not None and all(_is_idle(hook, role) for hook in hooks)


def role_of(module: Any) -> str | None:
    """What a module does, such as "mlp", if nobody would miss its call but for global hooks. Otherwise None."""
    kind = type(module)
    code = code_of(kind)
    if code is None or "forward" in module.__dict__:
        return None
    if _torch.has_call_hooks(module) and not _hooks_are_idle(module, code.role):
        return None
    if torch.compiler.is_compiling() and not callable(module.forward):  # only reading it makes Dynamo watch it
        return None
    if kind.__call__ is not nn.Module.__call__ and not (code.role == "layer" and _checkpoints(kind.__call__)):
        return None
    return code.role if _runs_as_known(module, code) else None


def family_of(module: Any) -> Family:
    """That of a module which has one of a family's roles."""
    kind = type(module)
    family = (_CODE.get(kind) or next(_CODE[base] for base in kind.__mro__ if base in _CODE)).family
    assert family is not None
    return family


def _unsharded(module: nn.Module) -> tuple[type, list[Any]]:
    """Its class and its hooks, without those by which `fully_shard` gathers its weights whenever it is called."""
    kind, hooks = type(module), [hook for table in _torch.call_hooks(module) for hook in table.values()]
    if kind.__bases__[0].__name__ != "FSDPModule" or kind.__name__ != f"FSDP{kind.__bases__[-1].__name__}":
        return kind, hooks
    others = [hook for hook in hooks if not (getattr(hook, "__module__", None) or "").startswith(_FSDP)]
    return kind.__bases__[-1], others


def inside_wrappers(module: nn.Module) -> nn.Module:
    """What PyTorch has wrapped to compile, shard or recompute it. Those wrappers pass any call on."""
    if type(module).__name__.endswith(_WRAPPERS) and "forward" not in vars(uncompiled(module)):
        kind, hooks = _unsharded(module)
        if kind.__module__.startswith("torch.") and not hooks:
            return inside_wrappers(next(module.children()))
    return module


def _role_when_sharded(module: nn.Module) -> str | None:
    kind, hooks = _unsharded(module)
    code = None if kind is type(module) else code_of(kind)
    if code is None or "forward" in module.__dict__ or not _runs_as_known(module, code):
        return None
    return code.role if all(_is_idle(hook, code.role) for hook in hooks) else None


def is_stock_itself(module: nn.Module) -> bool:
    """Whatever it holds, and though `fully_shard` may have hooks on it."""
    return bool(role_of(module) or _role_when_sharded(module))


def is_stock_throughout(module: nn.Module, sharded: bool = False) -> bool:
    """Whether it and all that it holds are stock. With `sharded`, PyTorch's data parallelism may lie around each."""
    module = inside_wrappers(module) if sharded else uncompiled(module)
    if not (type(module) in _CONTAINERS or role_of(module) or (sharded and _role_when_sharded(module))):
        return False
    for child in _torch.own_children(module).values():
        if child is not None and not is_stock_throughout(child, sharded):
            return False
    return True


def adopt(derived: type, base: type, original: type) -> None:
    """A converted class counts as its original, for as long as it keeps the `forward` of its Octavo base."""
    code = _CODE[derived] = Code(original)
    code.add_forward(derived, base, _DECORATORS)


def extend(derived: type[nn.Module], original: type) -> None:
    """So does a class with a `forward` of Octavo's that ends in its original's, if the original is known."""
    if (known := code_of(original)) is not None:
        code = _CODE[derived] = copy.copy(known)
        name = derived.forward.__code__.co_qualname
        code._slots = [*known._slots, _Slot(derived, "forward", _origin(derived.forward), name, _DECORATORS)]


def runs_stock_code(kind: type) -> bool:
    code = code_of(kind)
    return code is not None and code.is_stock()


def has_library_loss(model: Any, kind: type[nn.Module]) -> bool:
    """Whether the `forward` of this class, is Transformers' own, and would call its loss for next tokens."""
    definer = _definer(kind)
    home, name = definer.__module__, f"{definer.__name__}.forward"
    loss = getattr(kind, "loss_function", None)  # the model's own attribute may be the native loss by now
    return (
        home.startswith("transformers.")
        and is_defined_as(kind.forward, home, name)
        and isinstance(loss, property)
        and is_defined_as(loss.__get__(model), "transformers.loss.loss_utils", "ForCausalLMLoss")
    )


def has_function_modes() -> bool:
    """Whether a `TorchFunctionMode` may give functions another meaning. Of PyTorch's, only the distributed ones do."""
    for mode in _torch.function_modes():
        home = type(mode).__module__
        if home.startswith("torch.distributed.") or not home.startswith(("torch.", "octavo.")):
            return True
    return False


def is_intercepted() -> bool:
    """Whether user code would see the calls of all modules, or of the functions in them."""
    patched = not torch.compiler.is_compiling() and not _origin(nn.Module.__call__).startswith("torch.")
    return patched or _torch.has_foreign_global_hooks() or has_function_modes()


def is_plain(tensor: Any) -> bool:
    """Whether the core takes it, and PyTorch's functions mean for it what they usually do."""
    return (
        type(tensor) in _TENSORS
        and tensor.dtype in FLOATS
        and (tensor.is_cuda or tensor.is_cpu)
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


def is_traced() -> bool:
    """Whether a tracer or a transform runs the model, whose tensors the host may then not be able to read."""
    if torch.compiler.is_compiling() or native.watch.exporter is not None:
        return True
    return _torch.is_intercepted() and (_torch.is_building_graph() or _torch.active_transform(()) is not None)


def is_attention_function(function: object, kind: str) -> bool:
    """Whether it is Transformers' own for "sdpa", "flash" or "flex", or Octavo's that stands in for that."""
    home, decorators = f"transformers.integrations.{kind}_attention", (*_DECORATORS, "octavo.")
    return is_defined_as(function, home, f"{kind}_attention_forward", decorators)


def sdpa_is_stock() -> bool:
    return is_defined_as(nn.functional.scaled_dot_product_attention, _FUNCTIONAL, "scaled_dot_product_attention")


def attention_kind(attention: Any) -> str | None:
    """Which of Transformers' own functions a stock attention module would call: sdpa, eager, flash, flex or None."""
    home = type(attention).__module__
    library, name = sys.modules[home], attention.config._attn_implementation
    function = library.ALL_ATTENTION_FUNCTIONS.get(name, library.eager_attention_forward)
    if is_attention_function(function, "sdpa"):
        return "sdpa" if sdpa_is_stock() else None
    if is_attention_function(function, "flash"):  # sequence parallelism patches the function below it
        inner = vars(sys.modules["transformers.integrations.flash_attention"])["_flash_attention_forward"]
        unpatched = is_defined_as(inner, "transformers.modeling_flash_attention_utils", "_flash_attention_forward")
        return "flash" if unpatched else None
    if is_attention_function(function, "flex"):
        return "flex"
    repeats = is_defined_as(library.repeat_kv, home, "repeat_kv")
    return (
        "eager"
        if name in ("eager", None) and repeats and is_defined_as(function, home, "eager_attention_forward")
        else None
    )


def masks_are_stock(stack: Any, kind: str) -> bool:
    """Whether a stock model would make its masks with Transformers' own functions for that kind of attention."""
    home = "transformers.masking_utils"
    library, masking = vars(sys.modules[family_of(stack).home]), vars(sys.modules[home])
    functions = [(library, name) for name in ("create_causal_mask", "create_sliding_window_causal_mask")]
    functions += [(masking, name) for name in _MASK_PARTS]
    registered = masking["ALL_MASK_ATTENTION_FUNCTIONS"].get(stack.config._attn_implementation)
    maker = f"{kind}_attention_mask" if kind in ("flash", "flex") else f"{kind}_mask"
    return is_defined_as(registered, home, maker) and all(
        is_defined_as(names[name], home, name) for names, name in functions if name in names
    )
