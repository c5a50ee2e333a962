"""GroupedLinear and GroupedMLP: a weight for each expert, on rows that are sorted by expert."""

from typing import Any

import torch
from torch import Tensor

from octavo import _checks
from octavo._docstrings import with_arguments
from octavo._spec import ops
from octavo._spec.blocks import GATED, Activation, activation_block, check_activation, within
from octavo._spec.settings import role_name
from octavo.pytorch import _torch
from octavo.pytorch._call.parallel import counted_once
from octavo.pytorch._call.prepared import repeat
from octavo.pytorch._call.request import Request, RngTracker
from octavo.pytorch._call.run import run
from octavo.pytorch._call.sharding import Cut, TensorSplit, require_own_parts
from octavo.pytorch._layers import arguments
from octavo.pytorch._layers.experts.inputs import Counts, add_counts, add_experts
from octavo.pytorch._layers.module import Device, InitMethod, Module
from octavo.pytorch._quantization import weights as _weights
from octavo.pytorch._quantization.scaling import ScalingState
from octavo.pytorch._quantization.tensor import QuantizedTensor


def _each_matrix(method: InitMethod) -> InitMethod:
    """Fills a stack as it would separate weights."""

    def fill(stack: Tensor) -> None:
        for matrix in stack:
            method(matrix) if method else matrix.normal_(0, 0.023)

    return fill


class _Buffered(torch.autograd.Function):
    """Passes a tensor on through one buffer of the caller's, and its gradient back through another."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, buffers: dict[str, Tensor]) -> Tensor:
        ctx.buffer = buffers.get("dgrad_out")
        return buffers["out"].detach().copy_(x) if "out" in buffers else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient if ctx.buffer is None else ctx.buffer.detach().copy_(gradient), None


class Grouped(Module):
    """A module whose linear layers each have a weight, and scales, for every expert."""

    def __init__(self, gemms: int, groups: int, init_tracker: RngTracker, name: str | None) -> None:
        super().__init__(gemms, name)
        self._scaling = [ScalingState(groups) for _ in range(gemms)]
        self.get_rng_state_tracker = init_tracker

    def _quantize_weights(self, storage: _weights.Storage) -> None:
        raise NotImplementedError(f"{type(self).__name__}: Octavo does not support quantized_model_init for a stack")


@with_arguments(arguments.LAYER)
class GroupedLinear(Grouped):
    """A linear layer for each expert, all in one GEMM: `y_i = x_i W_i^T + b_i` for the i-th run of rows.

    The rows must be sorted by expert, as `moe_permute` sorts them, and need no padding. Inside `autocast` each expert
    has scales of its own. The parameters are `weight0`, `weight1` and so on, each [out_features, in_features], and
    `bias0`, `bias1` and so on, each [out_features].

    Args:
        num_gemms: The number of experts.
        {in_features, out_features}
        sequence_parallel: Moves no tokens here, since this layer does not communicate.
        {fuse_wgrad_accumulation, tp_group, tp_size, get_rng_state_tracker, rng_tracker_name, init_method}
        bias: Whether each expert has a bias, which starts at 0. It must be False under tensor parallelism.
        return_bias: Returns a list of the experts' biases after the result, instead of adding them.
        {params_dtype}
        parallel_mode: Under tensor parallelism, `"column"` gives each rank some of the output features and `"row"` some
            of the input features. That only shards the weights: any gathering or summing is yours to do.
        {device}
        ub_overlap_rs: No effect, since this layer does not communicate.
        ub_overlap_ag: No effect either.
        {ub_name, delay_wgrad_compute, save_original_input}
        single_grouped_weight: Makes one parameter `weight` [num_gemms, out_features, in_features] in place of the
            separate ones. That takes less time on the host, but `quantized_model_init` refuses it.
        single_grouped_bias: Likewise makes one parameter `bias` [num_gemms, out_features].
        {name}
        use_grouped_tensor: No effect. It is accepted for programs written for Transformer Engine.

    Example:
        ```python
        layer = te.GroupedLinear(3, 32, 16, bias=False, device="cpu")
        rows = torch.randn(10, 32)
        y = layer(rows, [4, 0, 6])
        torch.testing.assert_close(y[4:], rows[4:] @ layer.weight2.T)
        ```
    """

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: RngTracker = None,
        rng_tracker_name: str | None = None,
        init_method: InitMethod = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: Device = None,
        ub_overlap_rs: bool = False,
        ub_overlap_ag: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        name: str | None = None,
        use_grouped_tensor: bool | None = None,
    ) -> None:
        super().__init__(1, _checks.size(self, "num_gemms", num_gemms), get_rng_state_tracker, name)
        self.delay_wgrad_compute = delay_wgrad_compute
        _checks.one_of(self, "parallel_mode", str(parallel_mode), ("None", "column", "row"))
        self._join(tp_group, tp_size, sequence_parallel, splits=parallel_mode is not None)
        _checks.require(self.tp_size == 1 or not bias, self, "bias", "False under tensor parallelism", bias)
        self.num_gemms = num_gemms
        self.parallel_mode = parallel_mode
        sizes = [_checks.size(self, "out_features", out_features), _checks.size(self, "in_features", in_features)]
        axis = int(parallel_mode == "row")
        sizes[axis] = self._share(("out_features", "in_features")[axis], sizes[axis])
        self.out_features, self.in_features = sizes
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.rng_tracker_name = rng_tracker_name
        self.init_method = init_method
        self.use_bias = bias
        self.return_bias = return_bias
        self.single_grouped_weight = single_grouped_weight
        self.single_grouped_bias = single_grouped_bias

        self.weight_names = ["weight"] if single_grouped_weight else [f"weight{i}" for i in range(num_gemms)]
        self.bias_names = ["bias"] if single_grouped_bias else [f"bias{i}" for i in range(num_gemms)]
        self._cut(**dict.fromkeys(self.weight_names, Cut(axis + single_grouped_weight, (sizes[axis],))))
        shape = (num_gemms, *sizes)
        # In Transformer Engine's order, by which an optimizer's state is matched to them.
        for number in range(num_gemms):
            for weight in self.weight_names[number : number + 1]:
                self._new_parameter(weight, shape if single_grouped_weight else shape[1:], params_dtype, device)
            for own in self.bias_names[number : number + 1]:
                if bias and single_grouped_bias:
                    self._new_parameter(own, shape[:2], params_dtype, device)
                else:
                    self._new_bias(own, self.out_features, bias, params_dtype, device)
        self._finish_construction(device)

    def _initialize(self) -> None:
        for name in self.weight_names:
            fill = _each_matrix(self.init_method) if self.single_grouped_weight else self.init_method
            self._initialize_weight(getattr(self, name), fill, self.get_rng_state_tracker, self.rng_tracker_name)
        for name in self.bias_names:
            getattr(self, name).zero_()

    def _quantize_weights(self, storage: _weights.Storage) -> None:
        if self.single_grouped_weight:
            super()._quantize_weights(storage)
        for name in self.weight_names:
            if not isinstance(getattr(self, name), QuantizedTensor):
                setattr(self, name, storage.quantize(getattr(self, name), self.name, ""))

    def _look_up(self, names: list[str]) -> list[Any]:
        """A module's own attribute lookup is too slow for hundreds of experts."""
        parameters = self._parameters
        return [parameters[name] if name in parameters else getattr(self, name) for name in names]

    def _buffered(self, x: Tensor, argument: str, buffer: Tensor | None, for_gradient: bool = False) -> Tensor:
        if buffer is None:
            return x
        wanted, got = ((list(each.shape), each.dtype, each.device) for each in (x, buffer))
        _checks.require(got == wanted, self, f"the shape, dtype and device of {argument}", str(wanted), got)
        passed: Tensor = _Buffered.apply(x, {"dgrad_out" if for_gradient else "out": buffer})
        return passed

    @with_arguments(arguments.CALL)
    def forward(
        self,
        inp: Tensor,
        m_splits: Counts,
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Any:
        """Applies each expert's weight and bias to its run of rows.

        Args:
            inp: The rows, sorted by expert, [rows, in_features].
            {m_splits, is_first_microbatch}
            out: A buffer into which the result is copied. It must have the result's shape, dtype and device.
            dgrad_out: Likewise, a buffer for the input's gradient.

        Returns:
            The result, [rows, out_features]. With `return_bias` it is a pair of that and a list of the biases.
        """
        if self._split is not None and self._split.draws:
            require_own_parts("GroupedLinear", self._split, dict(self.named_parameters(recurse=False)))
        request = Request("grouped_linear", "x", self._buffered(inp, "dgrad_out", dgrad_out, True), is_first_microbatch)
        request.module_name = self.name
        request.delayed_wgrads = self._checked_delayed_wgrads() if self.delay_wgrad_compute else None
        add_counts(request, self, m_splits, self.num_gemms)
        biases = self._look_up(self.bias_names) if self.use_bias or self.return_bias else []
        bias = None
        if self.use_bias and not self.return_bias:
            bias = biases[0] if self.single_grouped_bias else torch.stack(biases)
        found = repeat(self._caller, Module, self, *request.inputs.values(), bias, is_first_microbatch)
        if not isinstance(found, tuple):
            request.prepare, request.undescribed = found, biases
            weights = self._look_up(self.weight_names)
            add_experts(request, "", weights, bias, self._scaling[0], self.fuse_wgrad_accumulation)
            found = tuple(run(request, ops.Grouped(), self._caller))
        y = self._buffered(found[0], "out", out)
        if not self.return_bias:
            return y
        if self.single_grouped_bias:
            biases = list(biases[0].unbind()) if self.use_bias else biases * self.num_gemms
        freed = _torch.is_fsdp_managed(self)  # as soon as this call returns
        return y, [each.to(y.dtype, copy=freed) for each in biases]

    def extra_repr(self) -> str:
        return f"{self.num_gemms}, {self.in_features}, {self.out_features}, bias={self.use_bias}"


@with_arguments(arguments.LAYER)
class GroupedMLP(Grouped):
    """An MLP for each expert, all in one call: `y_i = fc2_i(activation(fc1_i(x_i)))` for the i-th run of rows.

    The rows must be sorted by expert, as `moe_permute` sorts them, and need no padding. Inside `autocast` each expert
    has scales of its own. The parameters `fc1_weight`, `fc1_bias`, `fc2_weight` and `fc2_bias` are shaped like those of
    `LayerNormMLP`, with the expert as a further first axis. There is no norm.

    Args:
        num_experts: The number of experts.
        {hidden_size, ffn_hidden_size, activation, activation_params, bias, init_method, output_layer_init_method}
        tp_group: The process group of tensor parallelism. Each rank holds an equal part of every expert's
            `ffn_hidden_size`. All ranks pass the same rows, and get the same result.
        {tp_size, get_rng_state_tracker, fuse_wgrad_accumulation, params_dtype, device, name}

    Example:
        ```python
        experts = te.GroupedMLP(3, 32, 64, device="cpu")
        with te.autocast():
            y = experts(torch.randn(10, 32), [3, 0, 5])
        assert y.shape == (10, 32) and not y[8:].any()  # the last two rows are spare
        ```
    """

    fc1_weight: Tensor
    fc1_bias: Tensor
    fc2_weight: Tensor
    fc2_bias: Tensor
    _splits_features = False  # as tensor parallelism does, where expert parallelism splits the stack

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        ffn_hidden_size: int,
        *,
        activation: str = "swiglu",
        activation_params: dict[str, float] | None = None,
        bias: bool = False,
        init_method: InitMethod = None,
        output_layer_init_method: InitMethod = None,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: RngTracker = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
        name: str | None = None,
    ) -> None:
        super().__init__(2, _checks.size(self, "num_experts", num_experts), get_rng_state_tracker, name)
        self.num_experts = num_experts
        self.hidden_size = _checks.size(self, "hidden_size", hidden_size)
        self.ffn_hidden_size = _checks.size(self, "ffn_hidden_size", ffn_hidden_size)
        check_activation(self, activation, activation_params)
        self.activation = activation
        self.activation_params = {key: float(value) for key, value in (activation_params or {}).items()}
        self.use_bias = bias
        self.init_method = init_method
        self.output_layer_init_method = output_layer_init_method
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self._join(tp_group, tp_size, sequence_parallel=False)
        self._splits_features = self._split is not None
        width = self._share("ffn_hidden_size", ffn_hidden_size)
        self._cut(**{name: cut._replace(axis=cut.axis + 1) for name, cut in self._cuts(width).items()})
        for layer, shape in self._shapes(width).items():
            self._new_parameter(f"{layer}_weight", (num_experts, *shape), params_dtype, device)
            if bias:
                self._new_parameter(f"{layer}_bias", (num_experts, shape[0]), params_dtype, device)
            else:
                self._new_bias(f"{layer}_bias", 0, False, params_dtype, device)
        self._finish_construction(device)

    def _shapes(self, width: int) -> dict[str, tuple[int, int]]:
        """Those of the weights of one MLP with this activation."""
        return {"fc1": (width * (1 + (self.activation in GATED)), self.hidden_size), "fc2": (self.hidden_size, width)}

    def _cuts(self, width: int) -> dict[str, Cut]:
        """How tensor parallelism cuts such an MLP, of which a rank has this width."""
        fc1 = Cut(0, (width,) * (1 + (self.activation in GATED)))
        return {"fc1_weight": fc1, "fc1_bias": fc1, "fc2_weight": Cut(1, (width,))}

    def _feature_split(self) -> TensorSplit | None:
        return self._split if self._splits_features else None

    def _initialize(self) -> None:
        for stack, method in (self.fc1_weight, self.init_method), (self.fc2_weight, self.output_layer_init_method):
            self._initialize_weight(stack, _each_matrix(method), self.get_rng_state_tracker)
        self.fc1_bias.zero_()
        self.fc2_bias.zero_()

    def _activation(self, name: str) -> Activation:
        return activation_block(self.activation, self.activation_params, name)

    def _add_weights(self, request: Request, name: str, role: str | None) -> None:
        """`role` is this module's name for a custom recipe."""
        last_bias = self.fc2_bias
        if (split := self._feature_split()) is not None:
            request.across_ranks().add_linear(request.label, split, "experts")
            last_bias = counted_once(last_bias, split.ranks)
        layers = ("fc1", self.fc1_weight, self.fc1_bias), ("fc2", self.fc2_weight, last_bias)
        for (layer, weight, bias), state in zip(layers, self._scaling, strict=True):
            own, accumulates = bias if self.use_bias else None, self.fuse_wgrad_accumulation
            add_experts(request, within(name, layer), [weight], own, state, accumulates, role_name(role, layer))

    @with_arguments(arguments.CALL)
    def forward(self, inp: Tensor, m_splits: Counts, is_first_microbatch: bool | None = None) -> Tensor:
        """Applies each expert's MLP to its run of rows.

        Args:
            inp: The rows, sorted by expert, [rows, hidden_size].
            {m_splits, is_first_microbatch}

        Returns:
            The result, shaped like the input.
        """
        request = Request("grouped_mlp", "x", inp, is_first_microbatch)
        add_counts(request, self, m_splits, self.num_experts)
        found = repeat(self._caller, Module, self, *request.inputs.values(), is_first_microbatch)
        if isinstance(found, tuple):
            return found[0]
        request.prepare = found
        self._add_weights(request, "", self.name)
        spec = ops.Grouped(self._activation(""), "grouped_mlp", split_experts=self._splits_features)
        return run(request, spec, self._caller)[0]

    def extra_repr(self) -> str:
        sizes = f"{self.num_experts}, {self.hidden_size}, {self.ffn_hidden_size}"
        return f"{sizes}, activation={self.activation}, bias={self.use_bias}"
