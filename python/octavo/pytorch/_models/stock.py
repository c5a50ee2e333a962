"""Whether a module is stock: whether a call of it would run only the code that its library shipped.

A fast path goes around a module's `forward`, so it must ask on each call. Whatever is not listed here is not stock.
"""

import inspect
import sys
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from octavo.pytorch import _torch
from octavo.pytorch._bridge.native import FLOATS
from octavo.pytorch._quantization.tensor import QuantizedTensor
from octavo.pytorch._quantization.views import View


def uncompiled(module: nn.Module) -> nn.Module:
    """What `torch.compile` has wrapped, unless the wrapper has hooks of its own."""
    wrapped = type(module).__name__ == "OptimizedModule" and type(module).__module__.startswith("torch.")
    return module.get_submodule(_torch.COMPILED_CHILD) if wrapped and not _torch.has_call_hooks(module) else module


FAMILIES = {"Llama": "llama", "Mistral": "mistral", "Qwen2": "qwen2", "Qwen3": "qwen3"}
# By name, since other families' norms differ: Gemma's multiplies by 1 + weight.
NORM_FAMILIES = FAMILIES | {"Mixtral": "mixtral", "Phi3": "phi3", "Qwen2Moe": "qwen2_moe", "Qwen3Moe": "qwen3_moe"}

_TENSORS = (Tensor, nn.Parameter, QuantizedTensor, View, *_torch.TRACING_TENSORS)
_FUNCTIONAL = "torch.nn.functional"
# The packages whose decorators leave a function's meaning alone. `kernels` is how Transformers swaps in equal kernels.
_DECORATORS = ("transformers.", "kernels.", "peft.")


def _home(family: str) -> str:
    return f"transformers.models.{NORM_FAMILIES[family]}.modeling_{NORM_FAMILIES[family]}"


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
    ("transformers.activations", "GELUActivation"): ("tokenwise", []),
    ("transformers.pytorch_utils", "Conv1D"): ("conv1d", []),
    ("peft.peft_model", "PeftModel"): ("adapted", []),
    ("peft.peft_model", "PeftModelForCausalLM"): ("adapted", []),
    ("peft.tuners.lora.model", "LoraModel"): ("adapted", []),
    ("peft.tuners.lora.layer", "Linear"): ("tokenwise", []),
    ("peft.tuners.lora.layer", "Embedding"): ("tokenwise", []),
    ("peft.tuners.lora.dora", "DoraLinearLayer"): ("tokenwise", []),
    ("peft.utils.other", "ModulesToSaveWrapper"): ("tokenwise", []),
    ("peft.tuners.ia3.model", "IA3Model"): ("adapted", []),
    ("peft.tuners.ia3.layer", "Linear"): ("tokenwise", []),
    **{(_home(family), f"{family}RMSNorm"): ("norm", []) for family in NORM_FAMILIES},
    **{
        (_home(family), family + suffix): (role, [(_home(family), name) for name in functions])
        for family in FAMILIES
        for suffix, role, functions in [
            ("MLP", "mlp", []),
            ("Attention", "attention", ["apply_rotary_pos_emb", "rotate_half"]),
            ("DecoderLayer", "layer", []),
            ("RotaryEmbedding", "rotary", []),
            ("Model", "stack", []),
            ("ForCausalLM", "language_model", []),
        ]
    },
}


def _origin(function: object) -> str:
    return str(getattr(function, "__globals__", {}).get("__name__"))


def is_defined_as(function: object, home: str, name: str, decorators: tuple[str, ...] = _DECORATORS) -> bool:
    """Whether it is the function of that name in that module. `functools.wraps` copies neither globals nor code."""
    if isinstance(function, nn.Module) and _origin(type(function).forward).startswith("kernels."):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")  # it makes modules of them
    if isinstance(function, BuiltinFunctionType):
        return home == _FUNCTIONAL and function.__name__ == name
    while isinstance(function, FunctionType):
        origin = _origin(function)
        if origin == home and function.__code__.co_qualname == name:
            return True
        function = getattr(function, "__wrapped__", None) if origin.startswith(decorators) else None
    return False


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


class Code:
    """What the `forward` of a known class runs."""

    def __init__(self, kind: type) -> None:
        self.role, functions = _KNOWN[kind.__module__, kind.__name__]
        self._slots = [_Slot(sys.modules[home], name, home, name, _DECORATORS) for home, name in functions]
        # Some releases compute the rotation under no_grad.
        self.add_forward(
            kind, kind, (*_DECORATORS, "torch.utils._contextlib") if self.role == "rotary" else _DECORATORS
        )

    def add_forward(self, kind: type, source: type, decorators: tuple[str, ...]) -> None:
        definer = next(base for base in source.__mro__ if "forward" in vars(base))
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
    if code is None and not torch.compiler.is_compiling() and (kind.__module__, kind.__name__) in _KNOWN:
        code = _CODE[kind] = Code(kind)
    return code


def _checkpoints(call: object) -> bool:
    return is_defined_as(call, "transformers.modeling_layers", "GradientCheckpointingLayer.__call__")


def _is_idle(hook: Any, role: str) -> bool:
    """Whether it is one that Transformers or PEFT leaves on a model for good, and a fast path cannot disturb."""
    home, name = _origin(hook), getattr(hook, "__name__", "")
    if home.startswith(("transformers.", "peft.")) and name.startswith("make_inputs_require_grad"):
        return role == "tokenwise"  # which is always called
    if (home, name) != ("transformers.utils.output_capturing", "output_capturing_hook"):
        return False
    # Only `Decoder` goes around a layer, and it gives no hidden states. SDPA gives no attention weights.
    cell = dict(zip(hook.__code__.co_freevars, hook.__closure__, strict=True)).get("key")
    return role == "layer" or (role == "attention" and cell is not None and cell.cell_contents == "attentions")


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
    return code.role if code.is_stock() else None


def adopt(derived: type, base: type, original: type) -> None:
    """A converted class counts as its original, for as long as it keeps the `forward` of its Octavo base."""
    code = _CODE[derived] = Code(original)
    code.add_forward(derived, base, _DECORATORS)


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


def attends_by(attention: Any, implementations: tuple[str, ...]) -> bool:
    """Whether a stock attention module would call Transformers' own function for one of these."""
    home = type(attention).__module__
    library, name = sys.modules[home], attention.config._attn_implementation
    kind = next((kind for kind in implementations if (name or "eager").startswith(kind)), None)
    function = library.ALL_ATTENTION_FUNCTIONS.get(name, library.eager_attention_forward)
    if kind == "eager":
        repeats = is_defined_as(library.repeat_kv, home, "repeat_kv")
        return repeats and is_defined_as(function, home, "eager_attention_forward")
    if kind is None or not is_defined_as(
        function, f"transformers.integrations.{kind}_attention", f"{kind}_attention_forward"
    ):
        return False
    sdpa = nn.functional.scaled_dot_product_attention
    return kind != "sdpa" or is_defined_as(sdpa, _FUNCTIONAL, "scaled_dot_product_attention")


def masks_are_stock(stack: Any) -> bool:
    """Whether a stock model would make its masks with Transformers' own functions."""
    home = "transformers.masking_utils"
    library, masking = vars(sys.modules[type(stack).__module__]), vars(sys.modules[home])
    functions = [(library, name) for name in ("create_causal_mask", "create_sliding_window_causal_mask")]
    functions += [(masking, name) for name in ("causal_mask_function", "sliding_window_causal_mask_function")]
    registered = masking["ALL_MASK_ATTENTION_FUNCTIONS"].get(stack.config._attn_implementation)
    makers = ("sdpa_mask", "eager_mask", "flash_attention_mask", "flex_attention_mask")
    return any(is_defined_as(registered, home, name) for name in makers) and all(
        is_defined_as(names[name], home, name) for names, name in functions if name in names
    )
