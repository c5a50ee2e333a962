"""What users do to their models. Each change takes a model and an ExitStack, which undoes what is global.

A change draws from PyTorch's generator alone, so that a seed repeats it on another copy. It may give a new model.
"""

import copy
import functools
import sys
from unittest import mock

import torch
from torch import nn
from torch.nn.utils import parametrize, prune


def pick(items):
    items = list(items)
    return items[int(torch.randint(len(items), ()))]


def warp(output):
    """Like most users' code, it expects an axis for the batch."""
    if isinstance(output, tuple):
        return (warp(output[0]), *output[1:])
    assert output.dim() >= 3
    return output * 0.7 + 0.1 * output.tanh()


def warped(function):
    return functools.wraps(function)(lambda *arguments, **keywords: warp(function(*arguments, **keywords)))


def library_class(module):
    return next(kind for kind in type(module).__mro__ if kind.__module__.startswith(("torch.", "transformers.")))


def parts(model, *suffixes):
    """By name, so that the choice is the same before and after `convert`."""
    suffixes = suffixes or ("Linear", "Conv1D", "Norm", "MLP", "Attention", "DecoderLayer", "Activation", "SiLU")
    return [
        (name, module)
        for name, module in model.named_modules()
        if type(module).__name__.endswith(suffixes) and "lora_" not in name and "out_proj" not in name
    ]


def part(model, *suffixes):
    return pick(parts(model, *suffixes))[1]


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        return super().__getattr__(name) if name == "inner" else getattr(self.inner, name)

    def forward(self, *arguments, **keywords):
        return warp(self.inner(*arguments, **keywords))


class Halved(nn.Module):
    def forward(self, weight):
        return weight / 2


def hook(model, undo):
    part(model).register_forward_hook(lambda module, inputs, output: warp(output))


def pre_hook(model, undo):
    part(model, "Linear", "Norm", "MLP", "DecoderLayer").register_forward_pre_hook(lambda module, inputs: warp(inputs))


def backward_hook(model, undo):
    part(model, "Norm").register_full_backward_hook(lambda module, gradients, _: warp(gradients))


def global_hook(model, undo):
    chosen = part(model)
    handle = nn.modules.module.register_module_forward_hook(
        lambda module, _, out: warp(out) if module is chosen else None
    )
    undo.callback(handle.remove)


def subclass(model, undo):
    chosen = part(model)
    base = type(chosen)
    chosen.__class__ = type(base.__name__, (base,), {"forward": warped(base.forward), "__module__": __name__})


def wrapper(model, undo):
    name, chosen = pick(parts(model))
    model.set_submodule(name, Wrapper(chosen))


def own_forward(model, undo):
    chosen = part(model)
    chosen.forward = warped(chosen.forward)


def patched_class(model, undo):
    kind = library_class(part(model))
    undo.enter_context(mock.patch.object(kind, "forward", warped(kind.forward)))


def patched_call(model, undo):
    chosen, call = part(model, "Linear", "Conv1D", "Norm", "MLP"), nn.Module.__call__

    def patch(module, *arguments, **keywords):
        return (warped(call) if module is chosen else call)(module, *arguments, **keywords)

    undo.enter_context(mock.patch.object(nn.Module, "__call__", patch))


def patched_functional(model, undo):
    def scaled(function):
        return lambda *arguments, **keywords: 0.8 * function(*arguments, **keywords)

    for name in pick([["linear"], ["silu", "layer_norm", "rms_norm"]]):
        undo.enter_context(mock.patch.object(nn.functional, name, scaled(getattr(nn.functional, name))))


def function_mode(model, undo):
    class Scaling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return 0.9 * result if function.__name__ == "linear" else result

    undo.enter_context(Scaling())


def stored_parameters(model):
    found = [(module, name) for _, module in parts(model) for name, _ in module.named_parameters(recurse=False)]
    return [(module, name) for module, name in found if name in ("weight", "bias") and not isinstance(module, Wrapper)]


def parametrization(model, undo):
    parametrize.register_parametrization(*pick(stored_parameters(model)), Halved())


def pruning(model, undo):
    module, name = pick(stored_parameters(model))
    prune.l1_unstructured(module, name, 0.3)


def epsilon(model, undo):
    norm = part(model, "Norm")
    norm.eps = norm.variance_epsilon = 0.3


ANY_MODEL = [hook, pre_hook, backward_hook, global_hook, subclass, wrapper, own_forward, patched_class]
ANY_MODEL += [patched_call, patched_functional, function_mode, parametrization, pruning, epsilon]


def body(model):
    return next(module for module in model.modules() if "rotary_emb" in module._modules)


def patch_library(model, undo, name, wrap):
    library = sys.modules[library_class(body(model)).__module__]
    undo.enter_context(mock.patch.object(library, name, wrap(getattr(library, name))))


def activation(model, undo):
    part(model, "MLP").act_fn = pick([nn.ReLU, nn.Tanh, nn.GELU])()


def scaling(model, undo):
    part(model, "Attention").scaling = 0.4


def idle_attributes(model, undo):
    """Stock code reads none of these when it runs."""
    model.config.hidden_act = "relu"
    attention = part(model, "Attention")
    attention.sliding_window = 2
    if not hasattr(attention, "q_norm"):
        attention.q_norm = attention.k_norm = nn.RMSNorm(attention.head_dim, device=model.device).requires_grad_(False)


def window(model, undo):
    model.config.sliding_window = 3


def fewer_layers(model, undo):
    model.config.num_hidden_layers = 1


def new_rotary(model, undo):
    config = copy.deepcopy(model.config)
    config.rope_parameters = {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}
    body(model).rotary_emb = type(body(model).rotary_emb)(config).to(model.device)


def damped_rotary(model, undo):
    """No rotation any more, as in xPos."""

    def damp(module, inputs, output):
        return tuple(each * torch.linspace(0.5, 1, each.shape[-1], device=each.device) for each in output)

    body(model).rotary_emb.register_forward_hook(damp)


def partial_rotary(model, undo):
    body(model).rotary_emb.inv_freq[2:] = 0


def layer_without_rotary(model, undo):
    def level(module, inputs, keywords):
        cos, sin = keywords["position_embeddings"]
        return inputs, keywords | {"position_embeddings": (torch.ones_like(cos), torch.zeros_like(sin))}

    part(model, "DecoderLayer").register_forward_pre_hook(level, with_kwargs=True)


def patched_rotation(model, undo):
    patch_library(model, undo, pick(["apply_rotary_pos_emb", "rotate_half"]), warped)


def registered_attention(model, undo):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as functions

    undo.enter_context(mock.patch.dict(functions._global_mapping, sdpa=warped(functions["sdpa"])))


def patched_sdpa(model, undo):
    name = "scaled_dot_product_attention"
    undo.enter_context(mock.patch.object(nn.functional, name, warped(getattr(nn.functional, name))))


def registered_mask(model, undo):
    from transformers import masking_utils

    def near(*, mask_function, **keywords):
        within = masking_utils.and_masks(mask_function, masking_utils.sliding_window_overlay(3))
        return masking_utils.sdpa_mask(mask_function=within, **keywords | {"allow_is_causal_skip": False})

    undo.enter_context(mock.patch.dict(masking_utils.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, sdpa=near))


def embedding_hook(model, undo):
    model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: warp(output))


def model_hook(model, undo):
    def shift(module, inputs, output):
        output.last_hidden_state = warp(output.last_hidden_state)

    body(model).register_forward_hook(shift)


LLAMA = [activation, scaling, idle_attributes, window, fewer_layers, new_rotary, damped_rotary, partial_rotary]
LLAMA += [layer_without_rotary, patched_rotation, registered_attention, patched_sdpa, registered_mask]
LLAMA += [embedding_hook, model_hook]


def adapter(make):
    def change(model, undo):
        import peft

        adapted = peft.get_peft_model(model, make(peft, {"task_type": "CAUSAL_LM"}))
        with torch.no_grad():
            for parameter in adapted.parameters():
                parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
        return adapted.eval()

    return change


ADAPTERS = {
    "lora": adapter(lambda peft, task: peft.LoraConfig(target_modules=["v_proj", "up_proj"], **task)),
    "dora": adapter(lambda peft, task: peft.LoraConfig(target_modules=["o_proj"], use_dora=True, **task)),
    "ia3": adapter(lambda peft, task: peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[], **task)),
    "prompt": adapter(lambda peft, task: peft.PromptTuningConfig(num_virtual_tokens=3, **task)),
    "prefix": adapter(lambda peft, task: peft.PrefixTuningConfig(num_virtual_tokens=3, **task)),
}
