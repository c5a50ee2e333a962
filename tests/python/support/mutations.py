"""Changes that a user can make to a layer, its arguments or its modes between two calls. Each is a context."""

import contextlib
import copy
from functools import partial
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

import octavo.pytorch as te
from octavo import recipe as recipes
from support.checks import BF16, FP16, leaf, random

OTHER_VALUES = {
    "activation": ["reglu", "clamped_swiglu"],
    "normalization": ["RMSNorm", "LayerNorm"],
    "attn_mask_type": ["no_mask", "padding"],
    "qkv_format": ["bshd"],
    "attention_type": ["cross"],
    "layer_type": ["decoder"],
    "softmax_type": ["off-by-one"],
    "window_size": [(2, 0), [1, 0]],
    "bottom_right_diagonal": [False],
    "softmax_scale": [0.3],
    "_softcap": [0.5],
    "name": ["other"],
}
RECIPES = [
    None,
    recipes.Float8CurrentScaling(fp8_format=recipes.Format.E4M3),
    recipes.Float8CurrentScaling(fp8_dpa=True),
    recipes.Float8BlockScaling(),
    recipes.NVFP4BlockScaling(),
    recipes.DelayedScaling(amax_history_len=2),
    recipes.DelayedScaling(amax_history_len=3, margin=2),
    recipes.DelayedScaling(amax_history_len=2, amax_compute_algo=lambda history: 3 * history[0]),
]


class Case:
    """A layer with all that decides its call."""

    def __init__(self, layer, arguments, recipe):
        self.layer, self.arguments, self.recipe = layer, arguments, recipe
        self.device = next(layer.parameters()).device.type
        self.modes = []  # what makes each context that the call runs in
        self.around = lambda call: call()


@contextlib.contextmanager
def _entry(table, key, value):
    """Written behind `__setattr__`, as FSDP and `functional_call` do."""
    missing = object()
    before = table.get(key, missing) if isinstance(table, dict) else table[key]
    table[key] = value
    try:
        yield
    finally:
        if before is missing:
            del table[key]
        else:
            table[key] = before


@contextlib.contextmanager
def _done(do, undo):
    do()
    try:
        yield
    finally:
        undo()


def _data(tensor, change):
    before = tensor.data
    return _done(lambda: setattr(tensor, "data", change(before)), lambda: setattr(tensor, "data", before))


def _other_values(name, value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, float):
        return [value + 0.25, np.float32(0.125), np.float32(0.375)]
    return [value + 1] if isinstance(value, int) else OTHER_VALUES.get(name, [])


@contextlib.contextmanager
def _parametrized(part, name):
    parameters = dict(part._parameters)
    parametrize.register_parametrization(part, name, nn.Tanh())
    try:
        yield
    finally:
        parametrize.remove_parametrizations(part, name, leave_parametrized=False)
        part._parameters.clear()
        part._parameters.update(parameters)


def _tensor_changes(table, name):
    """By their names, each as a function that makes its context."""
    tensor = table[name]
    kind = nn.Parameter if isinstance(tensor, nn.Parameter) else lambda values, wanted: values.requires_grad_(wanted)

    def replaced(change):
        return lambda: _entry(table, name, kind(change(tensor.detach()), tensor.requires_grad))

    changes = {
        "another": replaced(lambda values: values.flip(-1)),
        "transposed": replaced(lambda values: values.transpose(0, -1).contiguous().transpose(0, -1)),
        "spaced": replaced(lambda values: values.repeat_interleave(2, -1)[..., ::2]),
        "misaligned": replaced(lambda values: values.flatten().repeat(2)[1 : 1 + values.numel()].view(values.shape)),
        "shorter": replaced(lambda values: values[1:].clone()),
        "meta": replaced(lambda values: values.to("meta")),
        "on the CPU": replaced(lambda values: values.cpu()),
        "absent": lambda: _entry(table, name, None),
    }
    if tensor.is_floating_point():
        wanted = tensor.requires_grad
        changes |= {
            "negated": replaced(torch._neg_view),
            "computed": lambda: _entry(table, name, tensor + 1),
            "narrower": lambda: _data(tensor, lambda values: values.to(BF16)),
            "new data": lambda: _data(tensor, lambda values: values / 2),
            "frozen": lambda: _done(lambda: tensor.requires_grad_(not wanted), lambda: tensor.requires_grad_(wanted)),
        }
    return changes


def _of_weight(table, name):
    """Writes, which kept copies must follow, and what hangs on the weight."""
    weight, attributes = table[name], vars(table[name])
    for label, alias in ("written", weight.detach), ("written through data", lambda: weight.data):
        yield label, partial(_done, *[lambda alias=alias: alias().neg_()] * 2)
    if "main_grad" in attributes:
        for label, change in _tensor_changes(attributes, "main_grad").items():
            if label != "frozen":
                yield f"main_grad {label}", change
        yield "overwrites", partial(_entry, attributes, "overwrite_main_grad", True)
        yield "hooked", partial(_entry, attributes, "grad_added_to_main_grad", False)

    def quantized_by(quantizer):
        other = nn.Parameter(quantizer(weight.detach().flip(-1)))
        vars(other).update({key: value for key, value in attributes.items() if key == "main_grad"})
        return _entry(table, name, other)

    e4m3, device = te.DType.kFloat8E4M3, weight.device
    for label, quantizer in {
        "both copies": te.Float8CurrentScalingQuantizer(e4m3, device=device),
        "one copy": te.Float8CurrentScalingQuantizer(e4m3, device=device, columnwise=False),
        "powers of two": te.Float8CurrentScalingQuantizer(
            e4m3, device=device, columnwise=False, force_pow_2_scales=True
        ),
        "the wrong copy": te.Float8CurrentScalingQuantizer(e4m3, device=device, rowwise=False),
        "strips": te.Float8BlockQuantizer(block_scaling_dim=1),
        "squares": te.Float8BlockQuantizer(block_scaling_dim=2),
    }.items():
        yield f"quantized with {label}", partial(quantized_by, quantizer)
    if isinstance(weight, te.QuantizedTensor):
        yield "another scale", partial(_entry, attributes, "rowwise_scale_inv", 2 * weight.rowwise_scale_inv)
        yield (
            "negated scale",
            partial(_entry, attributes, "rowwise_scale_inv", torch._neg_view(weight.rowwise_scale_inv)),
        )
        yield "fewer rows", lambda: quantized_by(lambda values: weight.quantizer(values[1:]))


def _of_part(part):
    attributes, kind = vars(part), type(part)
    for name, value in attributes.items():
        for other in _other_values(name, value):
            yield f"{name}={other!r}", partial(_entry, attributes, name, other)
    for name, parameter in part._parameters.items():
        for label, change in _tensor_changes(part._parameters, name).items():
            yield f"{name} {label}", change
        for label, change in _of_weight(part._parameters, name) if parameter.dim() > 1 else ():
            yield f"{name} {label}", change
        yield f"{name} parametrized", partial(_parametrized, part, name)
        for other, value in part._parameters.items():
            if other != name and value.shape == parameter.shape:
                yield f"{name} tied to {other}", partial(_entry, part._parameters, name, value)
    if "activation_params" in attributes:
        yield "limit", partial(_entry, part.activation_params, "limit", 0.25)
    if len(attributes.get("weight_names", ())) > 1:
        yield "order of weights", partial(_done, part.weight_names.reverse, part.weight_names.reverse)
    for name, child in part._modules.items():
        yield f"{name} replaced", lambda name=name, child=child: _entry(part._modules, name, _halved(child))
    yield "hook", lambda: part.register_forward_hook(_double)
    yield "pre-hook", lambda: part.register_forward_pre_hook(lambda _, inputs: (2 * inputs[0], *inputs[1:]))
    yield "backward hook", lambda: part.register_full_backward_hook(lambda _, found, __: _doubled(found))

    if not hasattr(kind, "_stock_forward"):  # a list of modules
        return

    def doubling(*arguments, **keywords):
        return _doubled(kind._stock_forward(*arguments, **keywords))

    yield "patched class", lambda: mock.patch.object(kind, "forward", doubling)
    yield "property on the class", lambda: mock.patch.object(kind, "eps", property(lambda _: 0.5), create=True)
    yield "wgrad delayed on the class", lambda: mock.patch.object(kind, "delay_wgrad_compute", True)
    subclass = type("Subclass", (kind,), {"forward": doubling})
    yield "subclass", partial(_done, *(partial(setattr, part, "__class__", each) for each in (subclass, kind)))


def _doubled(results):
    if isinstance(results, tuple):
        return tuple(None if result is None else 2 * result for result in results)
    return 2 * results


def _double(module, inputs, results):
    return _doubled(results)


@torch.no_grad()
def _halved(module):
    module = copy.deepcopy(module)
    for parameter in module.parameters():
        parameter /= 2
    return module


def _of_arguments(arguments, signature):
    x = next(iter(arguments.values()))
    length, batch, device = len(x), x.shape[1], x.device
    for name in [name for name, value in arguments.items() if isinstance(value, torch.Tensor)]:
        for label, change in _tensor_changes(arguments, name).items():
            yield f"{name} {label}", change
    values = {
        "is_first_microbatch": [True, False, None],
        "m_splits": [[0, length], [1, 1], [length, 1]],
        "fp8_output": [True],
        "fp8_grad": [True],
        "window_size": [(1, 0), (2, 0)],
        "attn_mask_type": ["no_mask"],
        "self_attn_mask_type": ["no_mask"],
        "core_attention_bias_type": ["alibi"],
        "core_attention_bias": [leaf((1, 1, length, length), x.dtype, device)],
        "attention_mask": [torch.arange(length, device=device).expand(batch, 1, 1, length) > 3],
        "cu_seqlens_q": [torch.tensor([0, 2, 5], dtype=torch.int32, device=device)],
        "rotary_pos_emb": [tuple(random((length, 1, 1, 8), torch.float32, device) for _ in "qk")],
        "max_seqlen_q": [length],
    }
    for name in sorted(values.keys() & signature):
        for value in values[name]:
            yield f"{name}={value!r:.20}", partial(_entry, arguments, name, value)


def _of_modes(case):
    def within(mode):
        return partial(_done, lambda: case.modes.append(mode), lambda: case.modes.remove(mode))

    device = case.device
    for recipe in RECIPES:
        yield f"recipe {recipe}", partial(_entry, vars(case), "recipe", recipe)
    if case.recipe is not None:
        yield "a recipe's field", partial(_entry, vars(case.recipe), "fp8_format", recipes.Format.E4M3)
    yield "no_grad", within(torch.no_grad)
    yield "inference_mode", within(torch.inference_mode)
    yield "strict", within(te.strict)
    for dtype in BF16, FP16:
        yield f"torch.autocast to {dtype}", within(partial(torch.autocast, device, dtype))
    for enabled in False, True:
        yield f"calibrating {enabled}", within(partial(te.autocast, enabled, True, RECIPES[5]))
    switch = partial(torch.use_deterministic_algorithms, warn_only=True)
    yield "deterministic", partial(_done, partial(switch, True), partial(switch, False))
    yield "eval", partial(_done, case.layer.eval, case.layer.train)
    yield "global hook", lambda: nn.modules.module.register_module_forward_hook(_double)
    for reentrant in False, True:

        def checkpointed(call, reentrant=reentrant):
            anchor = torch.ones((), requires_grad=True)
            # A reentrant one would make a returned bias its own output, and the parameter no leaf.
            return torch.utils.checkpoint.checkpoint(lambda _: _doubled(call()), anchor, use_reentrant=reentrant)

        yield f"checkpoint {reentrant}", partial(_entry, vars(case), "around", checkpointed)


def mutations(case):
    """Each one's name, and a function that makes its context."""
    signature = type(case.layer).forward.__code__.co_varnames
    found = [*_of_arguments(case.arguments, signature), *_of_modes(case)]
    for path, part in case.layer.named_modules():
        found += [(f"{path}: {label}", change) for label, change in _of_part(part)]
    return found
