"""Each format's class is the type of its tensors, whatever way they take."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import octavo.pytorch as te
from octavo import recipe
from support import ranks
from support.checks import BF16, FP32, assert_same, each, random

FORMATS = {  # the class, and a quantizer and a recipe that give it
    "tensor": (te.Float8Tensor, te.Float8CurrentScalingQuantizer(te.DType.kFloat8E5M2), recipe.DelayedScaling()),
    "row": (te.QuantizedTensor, te.Float8RowQuantizer(), recipe.Float8RowScaling()),
    "block": (te.Float8BlockwiseQTensor, te.Float8BlockQuantizer(), recipe.Float8BlockScaling()),
    "mx": (te.MXFP8Tensor, te.MXFP8Quantizer(torch.float8_e5m2), recipe.MXFP8BlockScaling()),
    "nv": (te.NVFP4Tensor, te.NVFP4Quantizer(), recipe.NVFP4BlockScaling()),
}


def through_a_file(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def stored_layer(name, device):
    with te.quantized_model_init(recipe=FORMATS[name][2]):
        return te.Linear(32, 32, params_dtype=BF16, device=device)


WAYS = {
    "detach": torch.Tensor.detach,
    "data": lambda x: x.data,
    "ellipsis": lambda x: x[...],
    "view": lambda x: x.view(-1, 32),
    "reshape": lambda x: x.reshape(x.shape),
    "clone": torch.Tensor.clone,
    "to": lambda x: x.to("cpu", copy=True),
    "parameter": nn.Parameter,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "file": lambda x: through_a_file(x, weights_only=False),
    "weights_only": lambda x: through_a_file(x, weights_only=True),
}


@each("name", FORMATS)
def test_the_type_is_that_of_the_format(device, name):
    kind, quantizer, _ = FORMATS[name]
    made = quantizer(random((32, 32), BF16, device)), quantizer.make_empty((32, 32), device=device)
    for tensor in *made, stored_layer(name, device).weight:
        assert type(tensor) is kind and repr(tensor.detach()).startswith(f"{kind.__name__}(")
        for way, take in WAYS.items():
            other = take(tensor)
            assert type(other) is kind, way
            assert_same(other.dequantize().detach().cpu(), tensor.dequantize().detach().cpu())


def test_a_view_of_the_same_shape_shares_writes_and_passes_gradients(device):
    weight = stored_layer("tensor", device).weight
    (weight.view(32, -1) * 3).sum().backward()
    assert_same(weight.grad, torch.full((32, 32), 3, dtype=BF16, device=device))
    weight.data.view(32, 32).fill_(2)
    assert weight.dequantize().unique().tolist() == [2] and weight.view(-1, 64).shape == (16, 64)
    with pytest.raises(RuntimeError, match="only one dimension"):
        weight.view(-1, -1)


def test_a_quantizer_with_state_opens_with_weights_only(device):
    quantizer = te.Float8Quantizer(torch.full((1,), 4.0, device=device), torch.zeros(1, device=device))
    loaded = through_a_file(quantizer(torch.ones(16, 16, device=device)), weights_only=True)
    assert type(loaded) is te.Float8Tensor and loaded.copy_(torch.full_like(loaded, 500)).dequantize().max() == 448 / 4


class OwnQuantizer(te.Float8CurrentScalingQuantizer):
    pass


def test_weights_only_runs_no_class_of_a_user():
    with pytest.raises(pickle.UnpicklingError, match="OwnQuantizer"):
        through_a_file(OwnQuantizer()(torch.ones(16, 16)), weights_only=True)


@each("weights_only", [False, True])
def test_a_file_that_names_one_class_for_all_formats_opens(weights_only):
    stored = torch.load(Path(__file__).parents[2] / "data" / "quantized-tensors-v1.pt", weights_only=weights_only)
    assert stored.keys() == FORMATS.keys() and isinstance(stored["block"][0], nn.Parameter)
    for name, (tensor, values) in stored.items():
        assert type(tensor) is type(nn.Parameter(tensor)) is FORMATS[name][0]
        assert_same(tensor.dequantize().detach(), values)


def renamed(state):
    state["sowwise"] = state.pop("rowwise")
    state["_part_names"] = [name.replace("rowwise", "sowwise") for name in state["_part_names"]]


DAMAGES = {
    "renamed codes": renamed,
    "other dtype": lambda state: state.update(rowwise=state["rowwise"].view(torch.int8)),
    "other strides": lambda state: state.update(rowwise=state["rowwise"].T.contiguous().T),
    "one storage": lambda state: state.update(rowwise=state["columnwise"]),
    "fewer rows": lambda state: state.update(rowwise=state["rowwise"][:16]),
    "no scales": lambda state: state.pop(next(name for name in state if "scale" in name)),
    "unlisted part": lambda state: state.update(_part_names=state["_part_names"][:-1]),
    "other format": lambda state: state.update(quantizer=te.Float8BlockQuantizer(torch.float8_e5m2)),
    "no quantizer": lambda state: state.pop("quantizer"),
    "no setting": lambda state: state.update(quantizer=object.__new__(te.Float8Quantizer)),
}


@each("name", FORMATS)
def test_a_file_whose_parts_do_not_fit_is_refused(device, name):
    for damage in DAMAGES.values():
        tensor = FORMATS[name][1](random((32, 32), BF16, device))
        damage(vars(tensor))
        with pytest.raises(ValueError, match="a damaged QuantizedTensor"):
            through_a_file(tensor, weights_only=True)


@each("name", FORMATS)
def test_any_shape_and_either_copy_come_back(device, name):
    for shape in (), (5,), (0, 16), (3, 0), (2, 3, 130):
        for copies in {}, {"rowwise": False}, {"columnwise": False}:
            (quantizer := FORMATS[name][1].copy()).set_usage(**copies)
            tensor = quantizer(random(shape, FP32, device))
            assert_same(through_a_file(tensor, weights_only=True).dequantize(), tensor.dequantize())


def test_a_write_keeps_the_format_and_so_the_type(device):
    weight, other = stored_layer("block", device).weight, te.MXFP8Quantizer()(random((32, 32), BF16, device))
    weight.data.copy_(other)
    weight.data = other
    assert type(weight) is te.Float8BlockwiseQTensor and weight.rowwise_block_scales.dtype == FP32


def test_transformer_engines_fields_are_refused():
    for arguments, keywords in (([16, 16],), {}), ((), {"shape": [16, 16], "dtype": FP32, "data": None}):
        with pytest.raises(NotImplementedError, match=r"Float8Tensor: .* call a quantizer"):
            te.Float8Tensor(*arguments, **keywords)


def test_a_compiled_graph_returns_each_type(device):
    torch.compiler.reset()
    copied = torch.compile(lambda x: (x.clone(), x + 1), backend="aot_eager", fullgraph=True)
    for name in "tensor", "mx":
        kind, quantizer, _ = FORMATS[name]
        clone, sums = copied(x := quantizer(random((32, 32), FP32, device)))
        assert type(clone) is kind
        assert_same((clone.dequantize(), sums), (x.dequantize(), x.dequantize() + 1))


def type_during_a_sharded_call(device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    layer, seen, chosen = te.Linear(128, 256, device=device), [], recipe.Float8BlockScaling()
    fully_shard(layer, mesh=init_device_mesh(device, (dist.get_world_size(),)))
    te.distributed.gather_weights_quantized(layer, chosen)
    layer.register_forward_pre_hook(lambda module, _: seen.append(type(module.weight)))
    with te.autocast(recipe=chosen):
        y = layer(random((16, 128), FP32, device))
    y.sum().backward()
    return seen


@pytest.mark.skipif(torch.__version__ < (2, 10), reason="needs PyTorch 2.10")
def test_fsdp_gathers_a_tensor_of_the_formats_type(device):
    assert ranks.run(2, type_during_a_sharded_call, device) == [[te.Float8BlockwiseQTensor]] * 2
