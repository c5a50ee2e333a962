"""Unmodified Megatron-Core on the shim, on the CPU. It changes its process for good, so only ranks may call `start`."""

import contextlib
import functools
import importlib.util
import multiprocessing
import os
import sys
import types
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from octavo.pytorch._bridge import native
from octavo.pytorch._training import graph
from support import simulated_graphs

COMPAT = Path(__file__).parents[3] / "compat"
VOCABULARY, LENGTH = 64, 16


def _on_the_cpu(value):
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


class _NoGpu(TorchFunctionMode):
    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.type and len(args) == 1:
            return function(*args).replace("torch.", "torch.cuda.")
        return function(*map(_on_the_cpu, args), **{name: _on_the_cpu(x) for name, x in (kwargs or {}).items()})


def _all_to_all(exchange, *arguments, **keywords):
    """Megatron-Core turns the sizes into arrays only as it fetches them from a GPU."""
    sizes = {name: x.tolist() for name, x in keywords.items() if name.endswith("sizes") and torch.is_tensor(x)}
    return exchange(*arguments, **keywords | sizes)


@functools.cache
def start():
    """Megatron-Core names the GPU everywhere, so this gives it the CPU under that name."""
    sys.path.insert(0, str(COMPAT))
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    if not hasattr(torch.jit, "script"):  # 0.16, the last release for Python 3.11, looks it up
        torch.jit.script = lambda function: function
    import megatron.core.models.gpt.gpt_layer_specs  # noqa: F401

    generator = torch.default_generator
    stand_ins = {
        "current_device": lambda: "cpu",
        "synchronize": lambda *_: None,
        "Stream": mock.MagicMock,
        "Event": mock.MagicMock,
        "current_stream": mock.MagicMock,
        "stream": lambda _: contextlib.nullcontext(),
        "is_current_stream_capturing": lambda: False,
        "manual_seed": generator.manual_seed,
        "get_rng_state": lambda *_, **__: generator.get_state(),
    }
    vars(torch.cuda).update(stand_ins)
    random = sys.modules["megatron.core.tensor_parallel.random"]
    random._get_cuda_rng_state = stand_ins["get_rng_state"]
    random._set_cuda_rng_state = lambda state, *_, **__: generator.set_state(state)
    rotary = sys.modules["megatron.core.models.common.embeddings.rotary_pos_embedding"]
    rotary.torch = types.SimpleNamespace(**vars(torch) | {"device": lambda *_: torch.device("cpu")})
    dist.all_to_all_single = functools.partial(_all_to_all, dist.all_to_all_single)
    _NoGpu().__enter__()


@contextlib.contextmanager
def parallel(**sizes):
    start()
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(**sizes)
    yield
    dist.barrier()  # the other rank may still be connecting to these groups
    parallel_state.destroy_model_parallel()


def gpt(seed=0, spec=None, **options):
    """Two layers in FP32. Weights are drawn whole and then cut, so that a seed gives one model on any ranks."""
    from megatron.core import tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
    from megatron.core.transformer import TransformerConfig

    tracker = options.get("use_te_rng_tracker", False)
    tensor_parallel.model_parallel_cuda_manual_seed(seed, te_rng_tracker=tracker, force_reset_rng=True)
    torch.manual_seed(seed)
    settings = {
        "num_layers": 2,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "init_method_std": 0.2,
    }
    config = TransformerConfig(**settings | options)
    experts = config.num_moe_experts
    layer = get_gpt_layer_with_transformer_engine_spec(experts, moe_grouped_gemm=bool(experts), **spec or {})
    return GPTModel(config, layer, VOCABULARY, LENGTH, position_embedding_type="rope")


def tokens():
    ids = torch.randint(VOCABULARY, (1, LENGTH + 1), generator=torch.Generator().manual_seed(1))
    return ids[:, :-1], ids[:, 1:]


def step(model, inputs=None, **keywords):
    """Each token's loss, and the gradients of their sum."""
    ids, labels = inputs or tokens()
    model.zero_grad()
    losses = model(ids, None, None, labels=labels, **keywords)
    losses.sum().backward()
    return losses.detach(), {name: parameter.grad for name, parameter in model.named_parameters()}


def descend(model, steps):
    """The losses."""
    losses = []
    for _ in range(steps):
        losses.append(step(model)[0])
        torch.optim.SGD(model.parameters(), 0.01).step()
    return losses


def summed(gradients):
    for gradient in gradients.values():
        dist.all_reduce(gradient)
    return gradients


gathered_bytes = []  # of each all-gather of parameters


@functools.cache
def _one_collective_at_a_time():
    """Megatron-Core coalesces those of its buckets, and gloo would give them all one dtype."""
    from megatron.core.distributed import param_and_grad_buffer as buffers

    def gather(whole, own, group, async_op):
        gathered_bytes.append(whole.nbytes)
        dist.all_gather_into_tensor(whole, own.clone(), group)

    def scatter(own, whole, op, group, async_op):
        dist.reduce_scatter_tensor(own, whole.clone(), op, group)

    buffers._coalescing_manager = lambda *_, **__: contextlib.nullcontext(mock.Mock())
    buffers.dist_all_gather_func, buffers.dist_reduce_scatter_func = gather, scatter


class Training:
    """A model in BF16 with DDP and the distributed optimizer. Each data-parallel rank has its own tokens."""

    def __init__(self, seed=0, ddp=None, optimizer=None, **options):
        from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

        _one_collective_at_a_time()
        precision = {"bf16": True, "params_dtype": torch.bfloat16}
        self.gpt = gpt(seed, **precision | {"use_cpu_initialization": False, "init_method_std": 0.05} | options)
        gathers = {"fp8_param_gather": self.gpt.config.fp8_param}
        ddp = {"grad_reduce_in_fp32": True, "use_distributed_optimizer": True, **gathers} | (ddp or {})
        self.model = DistributedDataParallel(self.gpt.config, DistributedDataParallelConfig(**ddp), self.gpt)
        optimizer = {"lr": 3e-3, "use_distributed_optimizer": True, **precision} | (optimizer or {})
        config = OptimizerConfig(fp8_recipe=self.gpt.config.fp8_recipe, **optimizer)
        self.optimizer = get_megatron_optimizer(config, [self.model])
        self.norms = []  # of each step's gradients

    def steps(self, count):
        """The mean loss of each step's two microbatches."""
        from megatron.core import parallel_state
        from megatron.core.distributed import finalize_model_grads

        generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
        lines, losses = torch.randint(VOCABULARY, (2, 1, LENGTH + 1), generator=generator), torch.zeros(count)
        for number in range(count):
            self.model.zero_grad_buffer()
            self.optimizer.zero_grad()
            self.gpt.set_is_first_microbatch()
            for line, context in zip(lines, (self.model.no_sync, contextlib.nullcontext), strict=True):
                with context():
                    loss = self.model(line[:, :-1], None, None, labels=line[:, 1:]).float().mean()
                    loss.backward()
                losses[number] += loss.detach() / 2
            finalize_model_grads([self.model])
            self.norms.append(float(self.optimizer.step()[1] or 0))
        return losses

    def state(self, sharding, **options):
        weights, layout = self.gpt.sharded_state_dict(), {"distrib_optim_sharding_type": sharding}
        return {"model": weights, "optimizer": self.optimizer.sharded_state_dict(weights, metadata=layout, **options)}

    def resumed(self, folder, other, sharding="dp_reshardable"):
        """`other`, after it has loaded this run's checkpoint."""
        from megatron.core import dist_checkpointing

        if self.model.ddp_config.overlap_param_gather:  # as its training script does
            self.model.start_param_sync(force_sync=True)
        with _forked_checkpoint_writer():
            dist_checkpointing.save(self.state(sharding), folder)
        loaded = dist_checkpointing.load(other.state(sharding, is_loading=True), folder)
        other.gpt.load_state_dict(loaded["model"])
        other.optimizer.load_state_dict(loaded["optimizer"])
        return other

    def capture(self):
        """Simulated graphs of the layers. Gives Megatron-Core's helper, and a list that grows with each replay."""
        from megatron.core.num_microbatches_calculator import reconfigure_num_microbatches_calculator
        from megatron.core.transformer.cuda_graphs import TECudaGraphHelper

        reconfigure_num_microbatches_calculator(
            rank=0, rampup_batch_size=None, global_batch_size=2, micro_batch_size=1, data_parallel_size=1
        )
        helper, replays = TECudaGraphHelper([self.model], self.gpt.config, LENGTH, 1, [self.optimizer]), []

        class Capturer(simulated_graphs.Capturer):
            @contextlib.contextmanager
            def capture(self):
                with super().capture() as replay, mock.patch.object(native, "is_capturing", lambda _: True):
                    yield lambda: replays.append(replay())

        with mock.patch.object(graph, "_Capturer", Capturer):
            helper.create_cudagraphs()
        if self.model.ddp_config.overlap_param_gather:
            helper.cuda_graph_set_manual_hooks()
        return helper, replays


@contextlib.contextmanager
def _forked_checkpoint_writer():
    """Megatron-Core 0.16 would spawn a process for its results, which takes seconds and would outlive the rank."""
    name = "megatron.core.dist_checkpointing.strategies.filesystem_async"
    if not importlib.util.find_spec(name):
        yield
        return
    with multiprocessing.get_context("fork").Manager() as forked, mock.patch(f"{name}._results_queue", forked.Queue()):
        yield
