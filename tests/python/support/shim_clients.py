"""Trains through the `transformer_engine` shim with unmodified clients. test_shim.py runs it in a process of its own.

Arguments are the device and the names of functions below. Each prints its name and result as a line of JSON.
"""

import importlib
import importlib.metadata
import importlib.util
import json
import os
import pickle
import sys
import warnings

import pytest
import torch
from torch import nn

import octavo.pytorch
from octavo.pytorch._bridge import native

STEPS = 12
requests = []


def watch_requests():
    plan = native.plan

    def record(op, options, *arguments):
        requests.append(options)
        return plan(op, options, *arguments)

    native.plan = record


def outcome(losses, model):
    layers = [type(part).__name__ for part in model.modules() if isinstance(part, octavo.pytorch.Linear)]
    formats = sorted({option for options in requests for option in options.split() if ".format=" in option})
    return {"losses": losses, "layers": len(layers), "formats": formats}


def network():
    return nn.Sequential(nn.Linear(32, 64, False), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 32))


def batch():
    x = torch.randn(24, 32)
    return x, x.flip(1)


def accelerate(device):
    from accelerate import Accelerator
    from accelerate.utils import TERecipeKwargs

    handlers = [TERecipeKwargs()] if importlib.util.find_spec("torchao") else None  # which it would prefer
    accelerator, model = Accelerator(mixed_precision="fp8", cpu=device == "cpu", kwargs_handlers=handlers), network()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 1e-2))
    (x, y), losses = (part.to(device) for part in batch()), []
    for _ in range(STEPS):
        loss = nn.functional.mse_loss(model(x), y)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return outcome(losses, model)


def _lightning():
    return importlib.import_module(
        "lightning.pytorch" if importlib.util.find_spec("lightning") else "pytorch_lightning"
    )


def lightning(device, **options):
    pl, losses = _lightning(), []

    class Task(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch):
            loss = nn.functional.mse_loss(self.network(batch[0]), batch[1])
            losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-2)

    options = options or {"precision": "transformer-engine"}
    trainer = pl.Trainer(accelerator=device, devices=1, max_epochs=1, barebones=True, **options)
    with trainer.init_module():
        task = Task()
    trainer.fit(task, torch.utils.data.DataLoader([batch()] * STEPS, batch_size=None))
    assert not isinstance(task.network[0].bias, nn.Parameter)
    return outcome(losses, task)


def lightning_replacing_classes(device):
    plugin = _lightning().plugins.TransformerEnginePrecision
    return lightning(device, plugins=plugin(weights_dtype=torch.bfloat16, replace_layers=True))


def _start_megatron():
    from megatron.core import parallel_state, tensor_parallel

    if not torch.distributed.is_initialized():
        os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
        parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def megatron(device, experts=None, **options):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig

    _start_megatron()
    sizes = {"num_layers": 2, "hidden_size": 128, "num_attention_heads": 4, "num_query_groups": 2}
    precision = {"bf16": True, "params_dtype": torch.bfloat16}
    config = TransformerConfig(**sizes, **precision, **{"fp8": "hybrid"} | options, num_moe_experts=experts)
    spec = get_gpt_layer_with_transformer_engine_spec(experts, moe_grouped_gemm=experts is not None)
    gpt = GPTModel(config, spec, 128, 32, position_embedding_type="rope").to(device, torch.bfloat16)
    model = DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), gpt)
    settings = OptimizerConfig(lr=3e-3, **precision)
    optimizer = get_megatron_optimizer(settings, [model], use_gloo_process_groups=False)
    ids, losses = torch.randint(128, (2, 33), device=device), []
    for _ in range(STEPS):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        gpt.set_is_first_microbatch()
        for line in ids.split(1):
            loss = model(line[:, :-1], None, None, labels=line[:, 1:]).float().mean()
            loss.backward()
        model.finish_grad_sync()
        optimizer.step()
        losses.append(loss.item())
    gpt.load_state_dict(gpt.state_dict())
    assert gpt.sharded_state_dict()
    return outcome(losses, gpt)


def megatron_llama(device):
    return megatron(
        device,
        fp8="e4m3",
        fp8_recipe="blockwise",
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=nn.functional.silu,
        add_bias_linear=False,
        apply_rope_fusion=True,
        recompute_granularity="full",
        recompute_method="uniform",
        recompute_num_layers=1,
    )


def megatron_experts(device):
    return megatron(device, 4, moe_grouped_gemm=True, moe_permute_fusion=True, add_bias_linear=False)


def surface(device):
    import transformer_engine as te
    from transformer_engine.pytorch.attention.rope import apply_fused_qkv_rotary_pos_emb
    from transformer_engine.pytorch.fp8 import FP8GlobalStateManager as Manager
    from transformer_engine.pytorch.fp8 import check_mxfp8_support
    from transformer_engine.pytorch.ops.basic import SwiGLU
    from transformer_engine.pytorch.ops.op import BasicOperation

    assert SwiGLU is te.pytorch.ops.SwiGLU is octavo.pytorch.ops.SwiGLU and issubclass(SwiGLU, BasicOperation)
    assert importlib.metadata.version("transformer-engine") == te.__version__
    assert all(hasattr(te.pytorch, name) for name in octavo.pytorch.__all__)
    assert check_mxfp8_support() == octavo.pytorch.check_mxfp8_support(native=True)

    delayed = te.common.recipe.DelayedScaling
    with warnings.catch_warnings(action="error"):
        recipe = delayed(amax_history_len=3, interval=1, override_linear_precision=(False,) * 3, device=0)
    with pytest.warns(UserWarning, match="ignores interval, margn"):
        assert delayed(interval=2, margn=1) == delayed()
    with pytest.raises(NotImplementedError, match="override_linear_precision"):
        delayed(override_linear_precision=(False, True, True))

    grouped, twin = (te.pytorch.GroupedLinear(2, 16, 16, device=device) for _ in range(2))
    x = torch.randn(8, 16, device=device)
    with te.pytorch.fp8_autocast(fp8_recipe=recipe):
        assert Manager.is_fp8_enabled() and Manager.get_fp8_recipe() is recipe and grouped.fp8
        assert [Manager.is_first_fp8_module() for _ in range(2)] == [True, False]
        y = grouped(x, [3, 5])
    y.sum().backward()
    assert not Manager.is_fp8_enabled() and grouped.fp8_meta["fp8_checkpoint"]
    state = pickle.loads(grouped.get_extra_state().numpy().tobytes())
    assert state["amax_history_fwd"].shape == (3, 6) and state["scale_bwd"].shape == (4,)
    assert state["scale_fwd"][3] == torch.tensor(448.0) / x[3:].abs().max().cpu()
    twin.load_state_dict(grouped.state_dict())
    with te.pytorch.autocast(recipe=recipe):
        assert torch.equal(twin(2 * x, [3, 5]), grouped(2 * x, [3, 5]))

    qkv, angles = torch.randn(5, 1, 2, 32, device=device), torch.full((5, 1, 1, 8), torch.pi, device=device)
    q, k, v = apply_fused_qkv_rotary_pos_emb(qkv, angles, 0 * angles, [16, 8, 8])
    torch.testing.assert_close([q, k, v], [-qkv[..., :16].reshape(5, 1, 4, 8), qkv[..., 16:24], qkv[..., 24:]])
    return {}


if __name__ == "__main__":
    watch_requests()
    for name in sys.argv[2:]:
        requests.clear()
        torch.manual_seed(0)
        try:
            print(json.dumps([name, globals()[name](sys.argv[1])]), flush=True)
        except Exception:
            sys.excepthook(*sys.exc_info())
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
