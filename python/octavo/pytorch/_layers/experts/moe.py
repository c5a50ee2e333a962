"""MoE: a router, its experts and an optional shared expert."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor

from octavo import _checks
from octavo._docstrings import with_arguments
from octavo._spec import ops
from octavo._spec.blocks import Bias, Blocks, Moe, RemoteExperts, activation_block, within
from octavo._spec.layers import Branch
from octavo._spec.settings import role_name
from octavo.pytorch._bridge.collectives import Group
from octavo.pytorch._call.parallel import counted_once, regrouped
from octavo.pytorch._call.request import LinearLayer, Request, RngTracker
from octavo.pytorch._call.run import autocast_dtype, run
from octavo.pytorch._call.sharding import Cut, TensorSplit
from octavo.pytorch._layers import arguments
from octavo.pytorch._layers.composite import Composite
from octavo.pytorch._layers.experts.dispatch import Dispatch
from octavo.pytorch._layers.experts.grouped import GroupedMLP
from octavo.pytorch._layers.experts.permutation import merge_copies, spread_copies
from octavo.pytorch._layers.experts.router import checked_routing
from octavo.pytorch._layers.module import Device, InitMethod, resolve_device
from octavo.pytorch._layers.norm import LayerNorm, NormModule, RMSNorm
from octavo.pytorch._layers.parts import as_sequence, call_on_share
from octavo.pytorch._quantization import autocast, weights
from octavo.pytorch._torch import disable_dynamo, has_foreign_global_hooks, reshaped


def _group_of_tokens(split: TensorSplit | None) -> Group | None:
    """The ranks that each have only some of the tokens."""
    return split.require_group() if split is not None and split.sequence_parallel else None


@with_arguments(arguments.LAYER, arguments.ROUTING)
class MoE(Composite):
    """A mixture of experts: each token goes to its `topk` best MLPs, and their results are summed by weight.

    For a token x, with the probabilities p that the router gives its chosen experts e:

        y = sum over e of p[e] * expert_e(x) + shared_expert(x)

    No token is dropped. The router's logits are `x router_weight^T`, in FP32. Inside `autocast` the experts are
    quantized, but never the router. The parameters are `router_weight` [num_experts, hidden_size] and those of the part
    `experts`, a `GroupedMLP`. A shared expert adds `shared_fc1_weight`, `shared_fc2_weight` and their biases.
    docs/experts.md is the guide.

    Args:
        {hidden_size}
        ffn_hidden_size: The width of each expert after its activation.
        num_experts: The number of experts, on all ranks together.
        {topk, activation, activation_params}
        bias: Whether the experts' linear layers have biases, which start at 0. The router never has one.
        shared_ffn_hidden_size: Adds a shared expert of this width, through which every token passes.
        {score_function, use_pre_softmax, num_groups, group_topk, scaling_factor}
        expert_bias: Adds an FP32 buffer `expert_bias` [num_experts], which is added to the scores for the choice but
            not for the probabilities. Update it yourself from the counts. It is refused under `"softmax"`.
        aux_loss_coeff: Also returns the loss that balances the experts, for you to add to yours. It equals this number
            when the load is even.
        return_counts: Also returns how many of the call's tokens chose each expert.
        expert_group: The process group of expert parallelism. Each of its ranks holds an equal run of the experts, and
            calls the layer with its own tokens.
        fp8_dispatch: Under a recipe, sends tokens to the experts of `expert_group` in E4M3 instead of the dtype that
            the layer computes in. It has no effect under `Int8RowScaling`, which is finer than E4M3.
        dispatch_chunks: Into how many equal runs each rank of `expert_group` cuts its experts. One run's tokens travel
            while another's are multiplied. The default is 2, or 1 if a rank has an odd number of experts.
        tp_group: The process group of tensor parallelism. Each rank holds an equal part of every expert's width, and
            of the shared expert's. It cannot be combined with `expert_group`.
        {tp_size}
        sequence_parallel: Under tensor parallelism, each rank passes and gets only its part of the first axis of the
            tokens. The auxiliary loss and the counts are still those of all tokens.
        init_method: A function that fills the router's weight and each fc1 weight in place. The default draws from a
            normal distribution with mean 0 and standard deviation 0.023.
        {output_layer_init_method}
        get_rng_state_tracker: A function that returns a `CudaRNGStatesTracker`, from whose stream `model-parallel-rng`
            the initial weights of `experts` are then drawn.
        fuse_wgrad_accumulation: Adds the gradient of each expert weight, the shared ones too, into `weight.main_grad`,
            which you create before the forward pass. The router's gradient goes to `grad` as usual.
        {params_dtype, device, name}

    Example:
        ```python
        moe = te.MoE(32, 64, num_experts=4, topk=2, aux_loss_coeff=0.01, device="cpu")
        with te.autocast():
            y, aux_loss = moe(torch.randn(2, 6, 32))
        (y.square().mean() + aux_loss).backward()
        ```
    """

    router_weight: Tensor
    shared_fc2_bias: Tensor
    expert_bias: Tensor | None
    _places: ClassVar[dict[str, str]] = {"experts": "experts"}

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_experts: int,
        topk: int = 2,
        *,
        activation: str = "swiglu",
        activation_params: dict[str, float] | None = None,
        bias: bool = False,
        shared_ffn_hidden_size: int | None = None,
        score_function: str = "softmax",
        use_pre_softmax: bool = False,
        num_groups: int | None = None,
        group_topk: int | None = None,
        scaling_factor: float | None = None,
        expert_bias: bool = False,
        aux_loss_coeff: float | None = None,
        return_counts: bool = False,
        expert_group: Any = None,
        fp8_dispatch: bool = True,
        dispatch_chunks: int | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        init_method: InitMethod = None,
        output_layer_init_method: InitMethod = None,
        get_rng_state_tracker: RngTracker = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
        name: str | None = None,
    ) -> None:
        super().__init__(0 if shared_ffn_hidden_size is None else 2, name)
        self.num_experts = _checks.size(self, "num_experts", num_experts)
        self._routing = checked_routing(
            self, topk, score_function, use_pre_softmax, num_groups, group_topk, scaling_factor
        )
        self.topk = topk
        biased = expert_bias and score_function == "softmax"
        _checks.require(not biased, self, "expert_bias", "False with the score function softmax", expert_bias)
        ranks = 1 if expert_group is None else dist.get_world_size(expert_group)
        _checks.require(ranks > 0, self, "expert_group", "a group that this process is in", expert_group)
        _checks.require(num_experts % ranks == 0, self, "num_experts", f"a multiple of the {ranks} ranks", num_experts)
        self._join(tp_group, tp_size, sequence_parallel)
        _checks.not_yet("MoE with tensor parallelism", expert_group=ranks > 1 and self._split is not None)
        self.hidden_size = hidden_size
        self.aux_loss_coeff = None if aux_loss_coeff is None else float(aux_loss_coeff)
        self.return_counts = return_counts
        self.expert_group = expert_group if ranks > 1 else None
        self.fp8_dispatch = fp8_dispatch
        self.dispatch_chunks = dispatch_chunks
        self._chunks(ranks)
        self.experts = GroupedMLP(
            num_experts // ranks,
            hidden_size,
            ffn_hidden_size,
            activation=activation,
            activation_params=activation_params,
            bias=bias,
            init_method=init_method,
            output_layer_init_method=output_layer_init_method,
            tp_group=tp_group,
            tp_size=tp_size,
            get_rng_state_tracker=get_rng_state_tracker,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation,
            params_dtype=params_dtype,
            device="meta",
            name=role_name(name, "experts"),
        ).to_empty(device=resolve_device(device))
        # The router and the shared expert keep these, whatever takes the place of `experts`.
        self.activation, self.activation_params = activation, dict(self.experts.activation_params)
        self.use_bias, self.fuse_wgrad_accumulation = bias, fuse_wgrad_accumulation
        self.init_method, self.output_layer_init_method = init_method, output_layer_init_method
        if ranks > 1:  # by this, initialization and checkpoints see the parts of one stack
            self.experts._split = TensorSplit(ranks, False, Group.of(expert_group, self, "expert_group"))
            self.experts._cut(**{name: Cut(0, (len(own),)) for name, own in self.experts.named_parameters()})
        self._new_parameter("router_weight", (num_experts, hidden_size), params_dtype, device)
        zeros = torch.zeros(num_experts, dtype=torch.float32, device=resolve_device(device))
        self.register_buffer("expert_bias", zeros if expert_bias else None)
        self._shared_layers = () if shared_ffn_hidden_size is None else ("fc1", "fc2")
        if shared_ffn_hidden_size is not None:
            width = _checks.size(self, "shared_ffn_hidden_size", shared_ffn_hidden_size)
            width = self._share("shared_ffn_hidden_size", width)
            self._cut(**{f"shared_{name}": cut for name, cut in self.experts._cuts(width).items()})
            for layer, shape in self.experts._shapes(width).items():
                self._new_parameter(f"shared_{layer}_weight", shape, params_dtype, device)
                self._new_bias(f"shared_{layer}_bias", shape[0], bias, params_dtype, device)
        self._finish_construction(device)

    def _initialize(self) -> None:
        self._initialize_weight(self.router_weight, self.init_method, None)
        if self.expert_bias is not None and self.expert_bias.is_meta:
            self.expert_bias = torch.empty_like(self.expert_bias, device=self.router_weight.device)
        if self.expert_bias is not None:
            self.expert_bias.zero_()
        for layer, method in zip(self._shared_layers, (self.init_method, self.output_layer_init_method)):  # noqa: B905
            self._initialize_weight(getattr(self, f"shared_{layer}_weight"), method, None)
            getattr(self, f"shared_{layer}_bias").zero_()

    def _quantize_weights(self, storage: weights.Storage) -> None:
        for part in self.experts.modules():
            if isinstance(part, GroupedMLP):
                part._quantize_weights(storage)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keeps `expert_bias` in FP32, since 16 bits would lose its small updates."""
        bias = self.expert_bias
        super()._apply(fn, recurse)
        if bias is not None and self.expert_bias is not None and self.expert_bias.dtype != bias.dtype:
            self.expert_bias = bias.to(self.expert_bias.device)
        return self

    def _add_router(self, request: Request, name: str) -> None:
        request.inputs[within(name, "router.weight")] = self.router_weight
        if self.expert_bias is not None:
            request.inputs[within(name, "expert_bias")] = self.expert_bias

    @property
    def topk(self) -> int:
        return self._routing.topk

    @topk.setter
    def topk(self, topk: int) -> None:
        _checks.require(topk <= self.num_experts, self, "topk", f"at most the {self.num_experts} experts", topk)
        self._routing = self._routing._replace(topk=_checks.size(self, "topk", topk))

    def _loss_coefficient(self) -> float | None:
        return None if self.aux_loss_coeff is None else float(self.aux_loss_coeff)

    def _chunks(self, ranks: int) -> int:
        own = self.num_experts // ranks
        if self.dispatch_chunks is None:
            return 1 if own % 2 else 2
        chunks = _checks.size(self, "dispatch_chunks", self.dispatch_chunks)
        _checks.require(own % chunks == 0, self, "dispatch_chunks", f"a divisor of a rank's {own} experts", chunks)
        return chunks

    def _describe_shared(self, request: Request, name: str, as_term: bool = False) -> Blocks | None:
        """With `as_term` it is this rank's term of a sum under tensor parallelism, without the last bias."""
        if not self._shared_layers:
            return None
        accumulates = self.fuse_wgrad_accumulation
        for layer, state in zip(self._shared_layers, self._scaling, strict=True):
            weight, bias = getattr(self, f"shared_{layer}_weight"), getattr(self, f"shared_{layer}_bias")
            linear = LinearLayer(within(name, layer), [weight], state, accumulates, role=role_name(self.name, layer))
            request.add_linear(linear, [bias] if self.use_bias and not (as_term and layer == "fc2") else [])
        return (
            self._linear(request, within(name, "fc1"), None if as_term else "column"),
            activation_block(self.activation, self.activation_params, name),
            self._linear(request, within(name, "fc2"), None if as_term else "row"),
        )

    def _fuses_experts(self) -> bool:
        if not self._fuses("experts", GroupedMLP):
            return False
        experts, split = self.experts, self.experts._feature_split()
        if (split is None) != (self._split is None):
            return False
        if not self._shared_layers:
            return True
        # The single call has one activation for both kinds.
        return experts.activation == self.activation and experts.activation_params == self.activation_params

    def _can_fuse(self) -> bool:
        return self.expert_group is None and self._fuses_experts()

    def _describe(self, request: Request, name: str) -> Blocks:
        experts, is_split = self.experts, self._split is not None
        if self._split is not None:
            request.across_ranks().add_linear(request.label, self._split, "experts")
        self._add_router(request, name)
        experts._add_weights(request, within(name, "experts"), experts.name)
        shared = self._describe_shared(request, name, as_term=is_split)
        activation = experts._activation(name)
        mixture = Moe(self._routing, activation, name, self._loss_coefficient(), shared, split_experts=is_split)
        if not (is_split and shared and self.use_bias):
            return (mixture,)
        request.inputs[within(name, "shared.bias")] = self.shared_fc2_bias
        return mixture, Bias(within(name, "shared"))

    def _results(self, outputs: Sequence[Tensor]) -> Any:
        """What was asked for, of a call's output, its optional loss and its counts."""
        wanted = outputs if self.return_counts else outputs[:-1]
        return tuple(wanted) if len(wanted) > 1 else wanted[0]

    def _sends_fp8(self) -> bool:
        settings = scope.settings if (scope := autocast.local.scope) else None
        if not (self.fp8_dispatch and settings) or settings.recipe.calibrate:
            return False
        # E4M3 rounds three times as coarsely as INT8 does.
        return not any(operands.input.format == "int8" for operands in settings.recipe.operands)

    def _call_router(self, inp: Tensor, holders: Group | None = None) -> Sequence[Tensor]:
        request = Request("router", "x", inp)
        self._add_router(request, "")
        if self._split is not None:
            request.inputs["router.weight"] = counted_once(self.router_weight, self._split.ranks)
        spec = ops.Router(self._routing, self._loss_coefficient())
        if holders is not None:
            spec = spec._replace(expert_parallel=holders.spec(), chunks=self._chunks(holders.ranks))
        return run(request, spec)

    def _tokens(self, inp: Tensor) -> Tensor:
        """As a matrix, in the dtype that the experts compute in."""
        tokens = Request("moe", "x", inp).inputs["x"]
        fits = tokens.dim() > 0 and tokens.shape[-1] == self.hidden_size
        _checks.require(fits, self, "the input's shape", f"[..., {self.hidden_size}]", list(tokens.shape))
        return tokens.reshape(-1, self.hidden_size).to(autocast_dtype(inp.device) or tokens.dtype)

    def _call_shared(self, tokens: Tensor, is_first_microbatch: bool | None) -> Tensor | None:
        request = Request("mlp", "x", tokens, is_first_microbatch)
        blocks = self._describe_shared(request, "")
        return None if blocks is None else self._run(request, blocks)[0]

    def _call_parts(self, inp: Tensor, is_first_microbatch: bool | None) -> Sequence[Tensor]:
        own, group = self._tokens(inp), _group_of_tokens(self._split)
        tokens = own if group is None else regrouped(group, own, gathers=True)
        probs, positions, *rest = self._call_router(inp if group is None else tokens)
        shared = self._call_shared(own, is_first_microbatch)
        rows = self.experts(spread_copies(tokens, positions, positions.numel()), rest[-1], is_first_microbatch)
        if group is None:
            return reshaped(merge_copies(rows, positions, probs, shared), inp.shape), *rest
        out = regrouped(group, merge_copies(rows, positions, probs), gathers=False)
        return reshaped(out if shared is None else out + shared, inp.shape), *rest

    def _call_across_ranks(self, inp: Tensor, is_first_microbatch: bool | None) -> Sequence[Tensor]:
        """Both ways have the same collectives, so a hook on one rank alone does no harm."""
        group = Group.of(self.expert_group, self, "expert_group")
        assert group is not None
        inp = Request("moe", "x", inp).inputs["x"]
        trains = torch.is_grad_enabled() and any(each.requires_grad for each in self.parameters())
        if trains and inp.is_floating_point() and not inp.requires_grad:
            # A plan drops the exchanges that only unwanted gradients need, but another rank may want its own.
            inp = inp.detach().requires_grad_()
        probs, positions, *rest, incoming = self._call_router(inp, group)
        dispatch = Dispatch(group, self._chunks(group.ranks), positions, rest[-1], incoming)
        experts = self.experts
        if self._fuses_experts() and experts.num_experts == incoming.shape[1] and not has_foreign_global_hooks():
            request = Request("moe", "x", inp, is_first_microbatch)
            dispatch.add_to(request)
            request.inputs["probs"] = probs
            experts._add_weights(request, "experts", experts.name)
            shared = self._describe_shared(request, "")
            block = RemoteExperts(experts._activation(""), group.spec(), self._sends_fp8(), shared)
            return self._run(request, (block,))[0], *rest
        tokens = self._tokens(inp)
        residual = self._call_shared(tokens, is_first_microbatch)
        rows = experts(*dispatch.send(tokens, self._sends_fp8()), is_first_microbatch)
        return reshaped(dispatch.collect(rows, probs, residual), inp.shape), *rest

    @with_arguments(arguments.CALL)
    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        """Routes the tokens, runs their experts and sums the results.

        Args:
            inp: The tokens, [..., hidden_size].
            {is_first_microbatch}

        Returns:
            The result, shaped like the input. With `aux_loss_coeff` or `return_counts` it is a tuple of the result,
            then the FP32 scalar loss if that is asked for, and then the int32 counts [num_experts] if those are.
        """
        if self.expert_group is not None:
            return self._results(_call_across_ranks_outside_graph(self, inp, is_first_microbatch))
        if not self._is_one_call():
            return self._results(_call_parts_outside_graph(self, inp, is_first_microbatch))
        request = Request("moe", "x", inp, is_first_microbatch)
        return self._results(self._run(request, self._describe(request, "")))

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, topk={self.topk}, score_function={self._routing.score_function}"


_call_parts_outside_graph = disable_dynamo(MoE._call_parts)
_call_across_ranks_outside_graph = disable_dynamo(MoE._call_across_ranks)


class LayerNormMoE(Composite):
    """The last branch of a transformer layer with experts. It gives what `moe(norm(x))` does, and `[norm output]`."""

    _places: ClassVar[dict[str, str]] = {"moe": ""}

    def __init__(
        self, layer: Any, given: dict[str, Any], hidden_size: int, ffn_hidden_size: int, eps: float, **options: Any
    ) -> None:
        """`given` holds the user's arguments for `MoE`. The rest are those that the layer would give its MLP."""
        super().__init__(name=options["name"])
        _checks.not_yet(
            "TransformerLayer with moe",
            parallel_attention_mlp=bool(layer.parallel_attention_mlp),
            save_hidden_in_fp8=options.get("save_hidden_in_fp8"),
        )
        twice = sorted(given.keys() & {"tp_group", "tp_size", "sequence_parallel"})
        _checks.require(not twice, layer, "moe", "without the layer's own arguments for tensor parallelism", twice)
        self._join(options["tp_group"], options["tp_size"], options["sequence_parallel"])
        _checks.require(
            options["set_parallel_mode"] or self.tp_size == 1, layer, "set_parallel_mode", "True on many ranks", False
        )
        kind = _checks.one_of(layer, "normalization", options["normalization"], ("LayerNorm", "RMSNorm"))
        self.norm = (LayerNorm if kind == "LayerNorm" else RMSNorm)(
            hidden_size,
            eps,
            zero_centered_gamma=options["zero_centered_gamma"],
            dtype=options["params_dtype"],
            device=options["device"],
        )
        inherited = {key: value for key, value in options.items() if key in inspect.signature(MoE).parameters}
        self.moe = MoE(hidden_size, ffn_hidden_size, **inherited | given)
        self.return_layernorm_output = options["return_layernorm_output"]

    def _can_fuse(self) -> bool:
        return self._fuses("norm", NormModule) and self._fuses("moe", MoE)

    def _describe(self, request: Request) -> Branch:
        return Branch(self.norm._describe(request, "moe"), self.moe._describe(request, "moe"))

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        normed = call_on_share(self.norm, inp, _group_of_tokens(self._split))
        results = self.moe(normed, is_first_microbatch)
        return (*as_sequence(results), normed) if self.return_layernorm_output else results
