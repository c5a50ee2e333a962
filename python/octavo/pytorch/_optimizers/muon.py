"""Muon: momentum whose matrices are orthogonalized, in batches of one shape."""

import itertools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from octavo import _checks
from octavo._docstrings import with_arguments
from octavo._spec.newton_schulz import Coefficients, iteration
from octavo._spec.optimizers import Orthogonalize, Update
from octavo.pytorch._bridge.native import is_capturing
from octavo.pytorch._optimizers import sharded_matrices
from octavo.pytorch._optimizers.base import ARGUMENTS, Group, Optimizer, zeros_like
from octavo.pytorch._optimizers.matrices import (
    TensorCut,
    TensorGroup,
    as_matrix,
    flattened_by_owners,
    is_flattened_by_shape,
    is_own_expert,
    tensor_cuts,
)
from octavo.pytorch._optimizers.sharded_matrices import Split
from octavo.pytorch._torch import is_dtensor, local, shaped_like

# A batch of this many elements needs up to 5 GiB of scratch memory, and wastes little of its last wave of tiles.
_BATCH_ELEMENTS = 2**29


class _Operands(NamedTuple):
    gradient: Tensor
    momentum: Tensor
    weights: Tensor


class _Kind(NamedTuple):
    """What the matrices of a batch have in common."""

    shape: tuple[int, int]  # of the whole matrix
    split: Split | None
    device: torch.device
    is_shared_out: bool


class _Layout(NamedTuple):
    """How this rank's elements of a parameter make matrices."""

    flattened: bool
    split: Split | None
    row_ranges: list[list[tuple[int, int]]] | None  # those of the whole that each rank has, if the split is of rows
    is_shared_out: bool


class _Matrices(NamedTuple):
    """Matrices of one parameter. This rank's elements of them are those of the pieces, one after the other."""

    number: int
    pieces: list[_Operands]


def _row_ranges(splits: Sequence[int], part: int, held: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Which rows of a shard, which holds these ranges of the whole, belong to one part of a repeating pattern."""
    period, offset = sum(splits), 0
    for begin, end in held:
        for start in range(begin // period * period + sum(splits[:part]), end, period):
            first, last = max(start, begin), min(start + splits[part], end)
            if first < last:
                yield offset + first - begin, offset + last - begin
        offset += end - begin


def _batches(all_matrices: list[_Matrices], most: int) -> Iterator[list[_Matrices]]:
    """As few batches of about `most` matrices as will do, of similar sizes."""
    total = sum(matrices.number for matrices in all_matrices)
    each = -(-total // -(-total // most))
    batch, count = [], 0
    for matrices in all_matrices:
        batch.append(matrices)
        count += matrices.number
        if count >= each or matrices is all_matrices[-1]:
            yield batch
            batch, count = [], 0


@with_arguments(ARGUMENTS)
class Muon(Optimizer):
    """Muon: steps along the orthogonalized momentum of each weight matrix.

    It has the arguments, defaults and state dict of `torch.optim.Muon`, and also takes stacks, fused matrices and
    shards. For a matrix p with the gradient g and the momentum buffer m:

        m = momentum * m + (1 - momentum) * g
        p = p - lr * (gain * orthogonalize(momentum * m + (1 - momentum) * g) + weight_decay * p)

    A group of parameters may have three more keys, which docs/optimizers.md explains:

    - `"algorithm": "adamw"` gives it AdamW instead. Vectors need that, since they are no matrices.
    - `"splits"` lists the row counts of the matrices that are fused in each parameter, such as those of Q, K and V.
      Each is then orthogonalized on its own.
    - `"flatten"` says whether a parameter with more than two axes is one matrix, as a convolution's weight is, or a
      stack of them.

    Args:
        {params, lr}
        weight_decay: The weight decay, which `gain` does not multiply.
        momentum: How much of m carries over to the next step.
        nesterov: False orthogonalizes m itself, instead of the mix above.
        ns_coefficients: The Newton-Schulz coefficients: one triple (a, b, c) for all iterations, a triple for each, or
            the name of one of the sets of `get_coefficients`.
        eps: The least norm by which a matrix is divided before the iterations.
        ns_steps: The number of iterations.
        adjust_lr_fn: Chooses `gain`. For None or `"original"` it is `sqrt(max(1, rows / columns))`. For
            `"match_rms_adamw"` it is `0.2 * sqrt(max(rows, columns))`, which suits a learning rate that was tuned for
            AdamW.
        group: A process group whose ranks all have the same gradients, as under DDP. Each rank then orthogonalizes a
            share of the matrices, and gathers the rest.
        tp_group: The process group of shards that are only marked as such by attributes, as Megatron-Core's are, or a
            function from a parameter to its group. DTensors and Octavo's own layers need none.
        accurate: Orthogonalizes in FP32 instead of FP16.
        {cast_weights}

    Example:
        ```python
        layer = te.Linear(32, 16, device="cpu")
        groups = [{"params": [layer.weight]}, {"params": [layer.bias], "algorithm": "adamw"}]
        optimizer = te.optimizers.Muon(groups, lr=3e-4, adjust_lr_fn="match_rms_adamw")
        layer(torch.randn(4, 32)).square().mean().backward()
        optimizer.step()
        ```
    """

    _tp_group: TensorGroup = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] | Coefficients = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        group: "dist.ProcessGroup | None" = None,
        tp_group: TensorGroup = None,
        accurate: bool = False,
        cast_weights: bool = False,
    ) -> None:
        self._group = group
        self._tp_group = tp_group
        self._accurate = accurate
        self.cast_weights = cast_weights
        self._flattened: dict[Tensor, bool] = {}
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        iteration = {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps}
        super().__init__(params, defaults | iteration | {"adjust_lr_fn": adjust_lr_fn})

    def _forget_history(self) -> None:
        super()._forget_history()
        self._cuts: dict[Tensor, TensorCut | None] = {}
        self._cycled: dict[int, float] = {}  # by the id of a group for AdamW: the momentum that it last followed

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("_flattened", {})

    def _is_flattened(self, param: Tensor, group: Group) -> bool:
        """Whether a parameter is one matrix, [out, all the rest], and no stack."""
        if param.ndim == 2 or group.get("flatten") is not None:
            return param.ndim > 2 and bool(group["flatten"])
        if param not in self._flattened:
            told = flattened_by_owners()
            for each in group["params"]:
                if each.ndim > 2:
                    self._flattened[each] = told[each] if each in told else is_flattened_by_shape(each)
        return self._flattened[param]

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and param_group.get("algorithm") == "adamw":
            param_group.setdefault("betas", (0.9, 0.999))
            param_group.setdefault("eps", 1e-8)
        super().add_param_group(param_group)

    def _iteration(self, group: Group) -> Orthogonalize:
        steps, coefficients = _checks.size(self, "ns_steps", group["ns_steps"]), group["ns_coefficients"]
        if isinstance(coefficients, Sequence) and coefficients and isinstance(coefficients[0], numbers.Real):
            coefficients = [coefficients] * steps
        return iteration(self, steps, coefficients, accurate=self._accurate, eps=group["eps"])

    def _check_group(self, group: Group) -> None:
        self._check_numbers(group, "eps")
        self._check_unset(group, "amsgrad", "maximize")
        splits = group.get("splits")
        if _checks.one_of(self, "algorithm", group.get("algorithm", "muon"), ("muon", "adamw")) == "adamw":
            self._check_numbers(group, "betas", below=1)
            _checks.require(splits is None, self, "splits", "absent from a group for AdamW", splits)
            return
        self._check_numbers(group, "momentum")
        self._iteration(group)
        if group["adjust_lr_fn"] is not None:
            _checks.one_of(self, "adjust_lr_fn", group["adjust_lr_fn"], ("original", "match_rms_adamw"))
        _checks.require(
            splits is None or (isinstance(splits, Sequence) and len(splits) > 0),
            self,
            "splits",
            "a sequence of row counts",
            splits,
        )
        for size in splits or ():
            _checks.size(self, "each of splits", size)
        _checks.require(group.get("flatten") in (None, True, False), self, "flatten", "a bool", group.get("flatten"))
        for param in group["params"]:
            expected = 'a matrix or a stack of them, outside groups with algorithm="adamw"'
            _checks.require(param.ndim >= 2, self, "each parameter", expected, param.shape)
            flattened = self._is_flattened(param, group)
            # The rows of a shard are known at the first step, since a layer's tp_group may be set later.
            if not dist.is_initialized():
                self._check_splits(group, param.shape[0 if flattened else -2])

    def _check_splits(self, group: Group, rows: int) -> None:
        splits = group.get("splits") or [1]
        _checks.require(rows % sum(splits) == 0, self, "the sum of splits", f"a divisor of the {rows} rows", splits)

    def _check_step(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        pairs = [(group, param) for group, params in work if group.get("algorithm") != "adamw" for param in params]
        if unknown := [param for _, param in pairs if param not in self._cuts]:
            self._cuts |= tensor_cuts(unknown, self._tp_group)
        for group, param in pairs:
            axis, cut = 0 if self._is_flattened(param, group) else param.ndim - 2, self._cuts[param]
            if group.get("splits"):
                ranks = dist.get_world_size(cut.group) if cut and cut.axis == axis else 1
                self._check_splits(group, param.shape[axis] * ranks)

    def _state_names(self, group: Group) -> set[str]:
        return {"exp_avg", "exp_avg_sq"} if group.get("algorithm") == "adamw" else {"momentum_buffer"}

    def state_dict(self) -> dict[str, Any]:
        """Each `step` is a tensor of its own, since `torch.distributed.checkpoint` loads into them."""

        def part_steps(_: object, saved: dict[str, Any]) -> None:
            for number, state in saved["state"].items():
                if "step" in state:
                    saved["state"][number] = state | {"step": state["step"].clone()}

        self._take_over_state()
        with self.register_state_dict_post_hook(part_steps, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            self._finish_taking_over(group, [])

    def _finish_taking_over(self, group: Group, params: list[Tensor]) -> None:
        if "step" in group and group["params"]:
            group["step"] = torch.as_tensor(group["step"]).to(group["params"][0].device, torch.int32)
            self._show_step(group)

    def _show_step(self, group: Group) -> None:
        """Also where `torch.optim.AdamW` has it, since some programs save an optimizer's `state` alone."""
        for param in group["params"]:
            if "exp_avg" in self.state.get(param, ()):
                step, count = group["step"], self._count(param)
                if is_capturing(param.device) or count.is_behind:
                    step = step.to(param.device) - count.missed(param.device)[0]
                self.state[param]["step"] = self._ledgers[param].shown_step = step

    def _follow_cycle(self, group: Group) -> None:
        """`OneCycleLR` and `CyclicLR` go by the defaults, so they cycle `momentum` in all groups, and mark them."""
        if "max_momentum" in group and self._cycled.get(id(group)) != group["momentum"]:
            self._cycled[id(group)] = group["momentum"]
            group["betas"] = (group["momentum"], group["betas"][1])

    def _state(self, param: Tensor, name: str) -> Tensor:
        if name not in self.state[param]:
            self._before_new_state(param)
            self.state[param][name] = zeros_like(param, self._state_dtype(param, name))
        state: Tensor = self.state[param][name]
        return state

    def _step_adamw(self, group: Group, params: list[Tensor]) -> None:
        moments, entries = {"first": "exp_avg", "second": "exp_avg_sq"}, {}
        for param in params:
            if "exp_avg" not in self.state[param]:
                self._start_counting(param, group)
            entries[param] = self._entry(param) | {
                part: local(self._state(param, name)) for part, name in moments.items()
            }
        self._follow_cycle(group)
        self._adam_step(Update("adam"), group, entries, on_device=True)
        self._show_step(group)

    def _layout(self, group: Group, param: Tensor) -> tuple[_Layout, Any]:
        """With it come the placements that a DTensor must have for the step."""
        flattened, cut = self._is_flattened(param, group), self._cuts[param]
        is_shared_out = self._group is not None and not (is_dtensor(param) or cut or is_own_expert(param))
        row_axis = 0 if flattened else param.ndim - 2
        if cut and cut.axis < row_axis:  # each rank has whole matrices of a stack
            cut = None
        placements, split = sharded_matrices.simplify(param, flattened, not cut) if is_dtensor(param) else (None, None)
        row_ranges = None
        if cut:
            ranks = dist.get_world_size(cut.group)
            if cut.axis == row_axis:
                split = Split(cut.group, -2, (param.shape[row_axis],) * ranks)
                row_ranges = [cut.ranges(rank) for rank in range(ranks)]
            else:  # the order of the columns does not matter
                split = Split(cut.group, -1, (math.prod(param.shape[row_axis + 1 :]),) * ranks)
        elif split and split.dim == -2:
            row_ranges = [[bounds] for bounds in itertools.pairwise([0, *itertools.accumulate(split.sizes)])]
        return _Layout(flattened, split, row_ranges, is_shared_out), placements

    def _step_group(self, group: Group, params: list[Tensor]) -> None:
        if group.get("algorithm") == "adamw":
            self._step_adamw(group, params)
            return
        kinds: dict[_Kind, list[_Matrices]] = {}
        copies = []
        for param in params:
            tensors = [self._gradient(param), self._state(param, "momentum_buffer"), self._weights(param)]
            layout, placements = self._layout(group, param)
            if is_dtensor(param) and placements != param.placements:
                self._step_redistributed(group, [shaped_like(param, tensors[0]), *tensors[1:]], placements, layout)
                continue
            shards = [local(tensor) for tensor in tensors]
            operands = _Operands(*(shard.contiguous() for shard in shards))
            copies += [pair for pair in zip(shards[1:], operands[1:], strict=True) if pair[0] is not pair[1]]
            self._sort(kinds, group, operands, layout)
        self._step_kinds(group, kinds)
        for shard, dense in copies:
            shard.copy_(dense)

    def _step_redistributed(self, group: Group, tensors: list[Any], placements: Any, layout: _Layout) -> None:
        """For matrices that are cut in several ways. All cuts but one are undone for the step."""
        simple = [tensor.redistribute(placements=placements).contiguous().clone() for tensor in tensors]
        kinds: dict[_Kind, list[_Matrices]] = {}
        self._sort(kinds, group, _Operands(*map(local, simple)), layout)
        self._step_kinds(group, kinds)
        for tensor, changed in zip(tensors[1:], simple[1:], strict=True):
            local(tensor).copy_(local(changed.redistribute(placements=tensor.placements)))

    @staticmethod
    def _sort(kinds: dict[_Kind, list[_Matrices]], group: Group, operands: _Operands, layout: _Layout) -> None:
        """Adds a parameter's matrices to their kinds."""
        flattened, split, row_ranges, is_shared_out = layout
        if flattened:
            operands = _Operands(*map(as_matrix, operands))
        *stack, rows, columns = operands.gradient.shape
        number, device, splits = math.prod(stack), operands.gradient.device, group.get("splits")
        whole = [rows, columns]
        if split is not None:
            whole[split.dim] = sum(split.sizes)
        if number * whole[0] * whole[1] == 0:
            return
        if splits is None:
            kind = _Kind((whole[0], whole[1]), split, device, is_shared_out)
            kinds.setdefault(kind, []).append(_Matrices(number, [operands]))
            return
        as_rows = [tensor.view(number * rows, columns) for tensor in operands]
        for part, size in enumerate(splits):
            ranges = [list(_row_ranges(splits, part, held)) for held in row_ranges or [[(0, rows)]]]
            own, part_split = ranges[0], split
            if split is not None and row_ranges is not None:
                sizes = tuple(sum(last - first for first, last in theirs) for theirs in ranges)
                own, part_split = ranges[split.rank], split._replace(sizes=sizes)
            pieces = [
                _Operands(*(tensor[matrix * rows + first : matrix * rows + last] for tensor in as_rows))
                for matrix in range(number)
                for first, last in own
            ]
            kind = _Kind((whole[0] // sum(splits) * size, whole[1]), part_split, device, is_shared_out)
            kinds.setdefault(kind, []).append(_Matrices(number, pieces))

    def _step_kinds(self, group: Group, kinds: dict[_Kind, list[_Matrices]]) -> None:
        for kind, all_matrices in kinds.items():
            ranks = (
                len(kind.split.sizes) if kind.split else dist.get_world_size(self._group) if kind.is_shared_out else 1
            )
            for batch in _batches(all_matrices, max(_BATCH_ELEMENTS // math.prod(kind.shape), ranks)):
                self._step_batch(group, kind, batch)

    def _step_batch(self, group: Group, kind: _Kind, batch: list[_Matrices]) -> None:
        pieces = [piece for matrices in batch for piece in matrices.pieces]
        shape = [sum(matrices.number for matrices in batch), *kind.shape]
        if kind.split is not None:
            shape[kind.split.dim] = kind.split.sizes[kind.split.rank]

        def pair(stack: Tensor) -> Iterator[tuple[_Operands, Tensor]]:
            parts = stack.view(-1).split([piece.gradient.numel() for piece in pieces]) if pieces else ()
            return ((piece, part.view(piece.gradient.shape)) for piece, part in zip(pieces, parts, strict=True))

        # BF16 has the range for gradients of any size. The result is normalized, so FP16 holds it more precisely.
        dtypes = (torch.float32, "float32") if self._accurate else (torch.bfloat16, "float16")
        directions = torch.empty(shape, dtype=dtypes[0], device=kind.device)
        self._update(
            Update("momentum", nesterov=bool(group["nesterov"])),
            {"momentum": group["momentum"]},
            [{"gradient": piece.gradient, "first": piece.momentum, "param": part} for piece, part in pair(directions)],
        )
        spec = self._iteration(group)._replace(dtype=dtypes[1])
        if kind.is_shared_out:
            result = self._share_out(directions, spec)
        else:
            result = sharded_matrices.orthogonalize(directions, spec, kind.split)
        rows, columns = kind.shape
        matches_adamw = group["adjust_lr_fn"] == "match_rms_adamw"
        gain = 0.2 * math.sqrt(max(rows, columns)) if matches_adamw else math.sqrt(max(1, rows / columns))
        self._update(
            Update("sgd", late_decay=True, gain=gain),
            {key: group[key] for key in ("lr", "weight_decay")},
            [{"gradient": part, "param": piece.weights} for piece, part in pair(result)],
            unscales=False,
        )

    def _share_out(self, directions: Tensor, spec: Orthogonalize) -> Tensor:
        ranks, rank = dist.get_world_size(self._group), dist.get_rank(self._group)
        each = -(-len(directions) // ranks)
        own = sharded_matrices.orthogonalize(directions[rank * each : (rank + 1) * each], spec, None)
        gathered = own.new_empty(ranks * each, *own.shape[1:])
        if len(own) < each:
            own = torch.cat([own, own.new_zeros(each - len(own), *own.shape[1:])])
        dist.all_gather_into_tensor(gathered, own, group=self._group)
        return gathered[: len(directions)]
