"""Training under torchrun: the ranks form a mesh of data, context and tensor parallelism."""

import argparse
import contextlib
import io
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lm import DemoError
from lm.corpus import Corpus
from lm.model import LanguageModel
from lm.settings import LEAN, RECIPES, Settings
from lm.training import History, Trainer, identity
from octavo.pytorch import distributed


def add_arguments(parser: argparse.ArgumentParser, count: Any) -> None:
    add = parser.add_argument_group("under torchrun", "ranks that these leave over take other sequences").add_argument
    add("--data-parallel", choices=["ddp", "fsdp"], help="how ranks share the weights (default: ddp)")
    add("--tensor-parallel", type=count, default=1, metavar="RANKS", help="ranks that share each layer's features")
    add("--sequence-parallel", action="store_true", help="those ranks also share the tokens between the GEMMs")
    add("--context-parallel", type=count, default=1, metavar="RANKS", help="ranks that share each sequence")
    add("--context-exchange", choices=["p2p", "all_gather", "a2a"], default="p2p", help="default: p2p, a ring")


@dataclass(frozen=True)
class Ranks:
    """This process's place among the others."""

    device: torch.device
    mesh: Any  # data, context, tensor
    replicas: Any  # the first two together, which hold the same weights
    fsdp: bool
    sequence_parallel: bool
    exchange: str


@contextlib.contextmanager
def joined(arguments: argparse.Namespace, device: torch.device) -> Iterator[Ranks | None]:
    """None outside torchrun. Inside, only the first rank prints."""
    tensor, context = arguments.tensor_parallel, arguments.context_parallel
    if "RANK" not in os.environ and not dist.is_initialized():
        if arguments.data_parallel or arguments.sequence_parallel or tensor * context > 1:
            raise DemoError("parallelism needs several processes: start with torchrun --nproc-per-node N")
        yield None
        return
    from torch.distributed.device_mesh import init_device_mesh

    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            # NCCL needs a GPU for each rank.
            enough = device.type == "cuda" and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count()
            dist.init_process_group("nccl" if enough else "gloo")
            stack.callback(dist.destroy_process_group)
        size = dist.get_world_size()
        if size % (tensor * context):
            raise DemoError(f"--tensor-parallel times --context-parallel must divide the {size} ranks")
        if dist.get_rank() > 0:
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        names = ("data", "context", "tensor")
        mesh = init_device_mesh(device.type, (size // (tensor * context), context, tensor), mesh_dim_names=names)
        replicas = init_device_mesh(device.type, (size // tensor, tensor), mesh_dim_names=("replicas", "tensor"))
        fsdp = arguments.data_parallel == "fsdp"
        yield Ranks(device, mesh, replicas["replicas"], fsdp, arguments.sequence_parallel, arguments.context_exchange)


def resumable(paths: dict[str, Path]) -> list[str]:
    """The recipes that have a complete checkpoint."""
    found = [recipe for recipe, path in paths.items() if any(path.glob("step-*/.metadata"))]
    if not found:
        raise DemoError(f"--resume: there is no checkpoint in {' or '.join(map(str, paths.values()))}")
    return found


def _local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor  # type: ignore[no-any-return]


class ParallelTrainer(Trainer):
    """The run of one process, from the same weights on the same batches. Its checkpoints are folders."""

    def __init__(self, recipe: str, settings: Settings, corpus: Corpus, ranks: Ranks) -> None:
        self.ranks = ranks
        self.tensor = ranks.mesh["tensor"]
        self.has_checkpoint = False
        if settings.optimizer != "adamw" and (settings.optimizer != "muon" or self.tensor.size() > 1):
            raise DemoError("under torchrun --optimizer must be adamw, or muon without --tensor-parallel")
        try:
            self.positions = distributed.context_positions(ranks.mesh.get_group("context"), settings.context)
            super().__init__(recipe, settings, corpus)
        except (ValueError, NotImplementedError) as error:
            raise DemoError(f"the model does not fit these ranks: {error}") from error
        self.positions = self.positions.to(ranks.device)

    def _build(self, device: torch.device) -> LanguageModel:
        from torch.distributed.fsdp import fully_shard

        ranks, recipe = self.ranks, RECIPES[self.recipe]()
        options = {"tp_group": self.tensor.get_group(), "sequence_parallel": ranks.sequence_parallel}
        options["save_hidden_in_fp8"] = self.recipe == LEAN
        model = LanguageModel(self.settings, recipe, device, set_parallel_mode=True, **options)
        self.sharded = {name for name, each in model.named_parameters() if hasattr(each, "partition_dim")}
        self.size = sum(
            each.numel() * (self.tensor.size() if name in self.sharded else 1)
            for name, each in model.named_parameters()
        )
        layers: Any = model.layers
        for layer in layers:
            layer.set_context_parallel_group(ranks.mesh.get_group("context"), cp_comm_type=ranks.exchange)
        self.call: nn.Module = model
        if not ranks.fsdp:
            self.call = nn.parallel.DistributedDataParallel(model, process_group=ranks.replicas.get_group())
            return model
        for part in (*layers, model):
            fully_shard(part, mesh=ranks.replicas, reshard_after_forward=True)
        if recipe is not None:
            distributed.gather_weights_quantized(model, recipe)
        return model

    def _loss(self, rows: torch.Tensor) -> torch.Tensor:
        """The mean over all the rows, with the gradient of this rank's part, which data parallelism averages."""
        mesh, scatters = self.ranks.mesh, self.ranks.sequence_parallel
        # The layers take [batch, context], so sequence parallelism, which cuts the first axis, deals whole rows.
        shares, share = mesh["data"].size(), mesh.get_local_rank("data")
        if scatters:
            shares, share = shares * self.tensor.size(), share * self.tensor.size() + self.tensor.get_local_rank()
        spare = (0, 0, 0, -len(rows) % shares)
        tokens = nn.functional.pad(rows[:, :-1].long(), spare).chunk(shares)[share][:, self.positions]
        targets = nn.functional.pad(rows[:, 1:].long(), spare, value=-100).chunk(shares)[share][:, self.positions]
        total = nn.functional.cross_entropy(self.call(tokens).flatten(0, 1), targets.flatten(), reduction="sum")
        own = total / rows[:, 1:].numel()
        whole = own.detach() / (1 if scatters else self.tensor.size())
        dist.all_reduce(whole)
        loss: torch.Tensor = whole + (own - own.detach()) * self.ranks.replicas.size()
        return loss

    def _clip(self) -> None:
        gradients = {name: _local(each.grad) for name, each in self.model.named_parameters()}
        if self.ranks.sequence_parallel:  # Octavo's layers have summed their own
            for name, gradient in gradients.items():
                if not name.startswith("layers."):
                    dist.all_reduce(gradient, group=self.tensor.get_group())
        norms = torch.stack(torch._foreach_norm(list(gradients.values())))
        squares = [
            norm**2 / (1 if name in self.sharded else self.tensor.size())
            for name, norm in zip(gradients, norms, strict=True)
        ]
        total = torch.stack(squares).sum() / (1 if self.ranks.fsdp else self.ranks.replicas.size())
        dist.all_reduce(total)
        torch._foreach_mul_(list(gradients.values()), (1 / (total.sqrt() + 1e-6)).clamp(max=1))

    def save(self, path: Path) -> None:
        """Earlier checkpoints go once this one is complete; those of another run, before it takes their names."""
        step, first = len(self.history.train_losses), dist.get_rank() == 0
        if not self.has_checkpoint and first:
            for stale in path.glob("step-*"):
                shutil.rmtree(stale)
        self.has_checkpoint = True
        dist.barrier()
        extra = {"identity": identity(self.recipe, self.settings, self.corpus), "history": asdict(self.history)}
        distributed.save_checkpoint(path, step, self.model, self.optimizer, extra)
        for older in path.glob("step-*") if first else ():
            if older.name != f"step-{step}":
                shutil.rmtree(older)

    def resume(self, path: Path) -> None:
        try:
            _, extra = distributed.load_checkpoint(path, self.model, self.optimizer)
        except ValueError as error:
            raise DemoError(f"--resume: {path} is from another run ({error})") from error
        if extra["identity"] != identity(self.recipe, self.settings, self.corpus):
            raise DemoError(f"--resume: {path} is from another run, with {extra['identity']}; repeat its arguments")
        self.history, self.has_checkpoint = History(**extra["history"]), True

    def whole_model(self, path: Path) -> LanguageModel | None:
        """On the first rank, the model of the last checkpoint for one process."""
        if dist.get_rank() > 0 or not self.has_checkpoint:
            return None
        model = LanguageModel(self.settings, RECIPES[self.recipe](), self.ranks.device)
        distributed.load_checkpoint(path, model)
        return model
