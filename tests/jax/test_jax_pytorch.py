"""JAX and PyTorch give the same numbers, side by side in one process."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import octavo.jax as te
import plain
from octavo.jax.flax import TransformerLayer
from octavo.recipe import Float8BlockScaling, Float8CurrentScaling, Int8RowScaling, NVFP4BlockScaling
from plain import normal

torch = pytest.importorskip("torch")
pt = pytest.importorskip("octavo.pytorch")

QUANTIZERS = {
    "current": pt.Float8CurrentScalingQuantizer,
    "row": pt.Float8RowQuantizer,
    "block": lambda: pt.Float8BlockQuantizer(block_scaling_dim=1),
    "mxfp8": pt.MXFP8Quantizer,
    "nvfp4": lambda: pt.NVFP4Quantizer(with_rht=True),
}


def tensor(array, device):
    return torch.from_numpy(np.array(array, np.float32)).to(device, torch.bfloat16)


@pytest.mark.parametrize("name", QUANTIZERS)
def test_quantized_bytes(device, name):
    x = normal(40, 200).astype(jnp.bfloat16)
    parts = te.quantize(x, te.QuantizerSet.create(plain.RECIPES[name]).x).parts
    expected = QUANTIZERS[name]()._cast(tensor(x, device))
    for part, values in expected.items():
        own = parts.get(part.replace("_", ".", 1), parts.get("scale_inv"))
        assert np.asarray(own).tobytes() == values.view(torch.uint8).cpu().numpy().tobytes(), part


def as_pytorch(params):
    attention, mlp = params["attention"], params["mlp"]
    qkv = np.concatenate([attention["query"]["kernel"], attention["kv"]["kernel"].reshape(128, -1)], 1)
    return {
        "self_attention.layernorm_qkv.layer_norm_weight": attention["query"]["scale"],
        "self_attention.layernorm_qkv.weight": qkv.T,
        "self_attention.proj.weight": attention["out"]["kernel"].T,
        "layernorm_mlp.layer_norm_weight": mlp["scale"],
        "layernorm_mlp.fc1_weight": mlp["wi_kernel"].reshape(128, -1).T,
        "layernorm_mlp.fc2_weight": mlp["wo_kernel"].T,
    }


RECIPES = {
    "bf16": None,
    **plain.RECIPES,
    "int8": Int8RowScaling(),
    "wgrad_squares": Float8BlockScaling(use_f32_scales=True, square_wgrad_input=True),
    "fp8_attention": Float8CurrentScaling(fp8_dpa=True, backward_override="high_precision"),
    "four_over_six": NVFP4BlockScaling(
        disable_2d_quantization=True, nvfp4_4over6="weights", backward_override="dequantized"
    ),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_layer_over_two_steps(device, name):
    if (device, name) == ("cuda", "int8"):
        pytest.skip("INT8 runs on the CPU alone")
    recipe, shared = RECIPES[name], {"num_gqa_groups": 1, "hidden_dropout": 0.0, "attention_dropout": 0.0}
    module = TransformerLayer(
        128,
        160,
        2,
        layernorm_type="rmsnorm",
        mlp_activations=("silu", "linear"),
        enable_relative_embedding=False,
        scale_attn_logits=True,
        **shared,
    )
    twin = pt.TransformerLayer(
        128,
        160,
        2,
        layernorm_epsilon=1e-6,
        normalization="RMSNorm",
        activation="swiglu",
        bias=False,
        fuse_qkv_params=True,
        qkv_weight_interleaved=False,
        attn_input_format="bshd",
        params_dtype=torch.bfloat16,
        device=device,
        **shared,
    )
    xs, dy = normal(2, 2, 32, 128).astype(jnp.bfloat16), normal(2, 32, 128, seed=1).astype(jnp.bfloat16)

    @jax.jit
    def step(variables, x):
        with te.autocast(recipe is not None, recipe):
            y, backward = jax.vjp(module.apply, variables, x)
        return y, *backward(jnp.asarray(dy))

    with te.autocast(recipe is not None, recipe):
        shapes = nn.unbox(jax.eval_shape(module.init, jax.random.key(0), xs[0]))
    variables = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    variables["params"] = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), plain.filled(shapes["params"]))
    for path, value in as_pytorch(variables["params"]).items():
        twin.get_parameter(path).data.copy_(tensor(value, device))

    for x in xs:
        y, gradients, dx = jax.device_get(step(variables, x))
        variables = gradients | {"params": variables["params"]}
        twin.zero_grad()
        leaf = tensor(x, device).requires_grad_()
        with pt.autocast(recipe is not None, recipe=recipe):
            output = twin(leaf)
        output.backward(tensor(dy, device))
        expected = [output, leaf.grad, {path: parameter.grad for path, parameter in twin.named_parameters()}]
        expected = jax.tree.map(lambda value: value.detach().float().cpu().numpy(), expected)
        # On a GPU, a kernel that is stored the other way round may take a GEMM that sums in another order.
        plain.assert_close([y, dx, as_pytorch(gradients["params"])], expected, 0 if device == "cpu" else 2**-8)
