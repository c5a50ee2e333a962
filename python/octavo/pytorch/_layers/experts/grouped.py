"""GroupedLinear and GroupedMLP: a weight for each expert, on rows that are sorted by expert."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo import _checks
from octavo.pytorch import _native, _weights
from octavo.pytorch._mlp import _CLAMP_PARAMETERS, _GATED, _UNGATED
from octavo.pytorch._module import Device, InitMethod, Module
from octavo.pytorch._parallel import Cut
from octavo.pytorch._quantized_tensor import QuantizedTensor
from octavo.pytorch._request import Request, RngTracker
from octavo.pytorch._scaling import ScalingState
from octavo.recipe import _Settings

Counts = Sequence[int] | Tensor


def host_counts(owner: object, argument: str, counts: Counts, groups: int, rows: int) -> list[int]:
    listed = counts.tolist() if hasattr(counts, "tolist") else counts
    whole = isinstance(listed, Sequence) and all(isinstance(count, (int, numbers.Integral)) for count in listed)
    if not (whole and len(listed) == groups and min(listed) >= 0 and sum(listed) <= rows):
        expected = f"{groups} integers that are not negative and add up to at most the {rows} rows"
        _checks.require(False, owner, argument, expected, listed)
    return list(listed)


def to_device(values: Sequence[int], device: torch.device) -> Tensor:
    """Without waiting for the device. A CUDA graph must not read host memory that goes away."""
    if torch.compiler.is_compiling() or device.type != "cuda":
        return torch.tensor(values, device=device)
    if torch.cuda.is_current_stream_capturing():
        return torch.cat([torch.full((1,), value, device=device) for value in values])
    return torch.tensor(values, device="cpu").to(device, non_blocking=True)


def _each_matrix(method: InitMethod) -> InitMethod:
    """Fills a stack as it would separate weights."""

    def fill(stack: Tensor) -> None:
        for matrix in stack:
            method(matrix) if method else matrix.normal_(0, 0.023)

    return fill


@functools.cache
def _separate_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}weight.{number}" for number in range(count)]


class _Stack(torch.autograd.Function):
    """A tensor of one element that receives the gradients of separate weights as one stack."""

    @staticmethod
    def forward(ctx: Any, overwrites: bool | None, *weights: Any) -> Tensor:
        """`overwrites` is None unless the gradients go into `main_grad`."""
        ctx.overwrites, ctx.weights = overwrites, weights
        ctx.set_materialize_grads(False)
        dtype = weights[0].dtype if overwrites is None else torch.float32
        return torch.empty((), dtype=dtype, device=weights[0].device).expand(len(weights), *weights[0].shape)

    @staticmethod
    def backward(ctx: Any, stack: Tensor | None) -> tuple[Tensor | None, ...]:
        if stack is None:  # it is left for `backward_dw`
            return (None,) * len(ctx.needs_input_grad)
        if ctx.overwrites is None:
            return None, *stack.unbind()
        gradients: list[Tensor | None] = []
        batches: dict[bool, tuple[list[Tensor], list[Tensor]]] = {}
        for weight, gradient, wanted in zip(ctx.weights, stack.unbind(), ctx.needs_input_grad[1:], strict=True):
            hooked = wanted and hasattr(weight, "grad_added_to_main_grad")
            gradients.append(weight.new_zeros(()).expand_as(weight) if hooked else None)
            if hooked:  # Megatron's hooks run only if autograd gets a tensor
                weight.grad_added_to_main_grad = True
            if wanted:
                batch = batches.setdefault(ctx.overwrites or getattr(weight, "overwrite_main_grad", False), ([], []))
                batch[0].append(weight.main_grad)
                batch[1].append(gradient)
        for overwrites, batch in batches.items():
            (torch._foreach_copy_ if overwrites else torch._foreach_add_)(*batch)
        return None, *gradients


class ExpertRequest(Request):
    """A request whose linear layers may have a weight for each expert."""

    def __init__(self, op: str, first: Tensor, is_first_microbatch: bool | None) -> None:
        super().__init__(op, "x", first, is_first_microbatch)
        self._expert_weights: dict[str, Sequence[Tensor]] = {}

    def add_counts(self, owner: object, counts: Counts, groups: int) -> None:
        if not isinstance(counts, Tensor) or (counts.device != self.device and counts.device.type == "cpu"):
            rows = self.inputs["x"].shape[:-1].numel()
            counts = to_device(host_counts(owner, "m_splits", counts, groups, rows), self.device)
        self.inputs["counts"] = counts.contiguous()

    def add_experts(
        self, prefix: str, weights: Sequence[Tensor], bias: Tensor | None, state: ScalingState, accumulates: bool
    ) -> None:
        """`weights` is one stack, or a matrix for each expert."""
        self._expert_weights[prefix] = weights
        self._states[prefix + "scaling"] = state
        if weights[0].dim() == 3:
            self.inputs[prefix + "weight"] = weights[0]
            if accumulates:
                self._accumulating[prefix] = weights[0]
        elif not torch.compiler.is_compiling():
            self._add_separate(prefix, weights, accumulates)
        elif accumulates or self.backlog is not None or isinstance(weights[0], QuantizedTensor):
            _add_separate_outside_graph(self, prefix, weights, accumulates)
        else:
            self.inputs[prefix + "weight"] = torch.stack(list(weights))
        if bias is not None:
            self.inputs[prefix + "bias"] = bias

    def _add_separate(self, prefix: str, weights: Sequence[Any], accumulates: bool) -> None:
        for number, weight in enumerate(weights if accumulates and torch.is_grad_enabled() else ()):
            if weight.requires_grad and getattr(getattr(weight, "main_grad", None), "shape", None) != weight.shape:
                raise ValueError(
                    f"{self.op}: fuse_wgrad_accumulation needs a tensor of the weight's shape in "
                    f"weight{number}.main_grad"
                )
        self.inputs[prefix + "weight"] = _Stack.apply(bool(self.is_first_microbatch) if accumulates else None, *weights)
        values = [weight.detach() for weight in weights]
        if isinstance(values[0], QuantizedTensor):
            values = [value.dequantize() for value in values]
        self.inputs.update(zip(_separate_names(prefix, len(values)), values, strict=True))

    def _reuse_weights(self, settings: _Settings, training: bool) -> None:
        super()._reuse_weights(settings, training)
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return
        for prefix, weights in self._expert_weights.items():
            state = self._states[prefix + "scaling"]
            versions = [(weight.data_ptr(), weight.is_inference() or weight._version) for weight in weights]
            key = (settings.options, training, _weights._optimizer_steps().count, *versions)
            if self.is_first_microbatch or state.cached_weight is None or state.cached_weight.key != key:
                state.cached_weight = None  # so that the old copies and the new never coexist
                state.cached_weight = _weights.Cached(key, self._quantize_experts(prefix, settings, training))
            self._add_copies(prefix, state.cached_weight.copies)

    def _quantize_experts(self, prefix: str, settings: _Settings, training: bool) -> _weights.Copies:
        values = _weights._quantizer_options(settings, prefix)
        if values.get("scheme") in ("mx", "nv"):  # these are multiplied in 16 bits, so there is nothing to keep
            return _weights.Copies({}, [])
        starts = (prefix + "weight", prefix + "scaling")
        inputs = {name.removeprefix(prefix): x.detach() for name, x in self.inputs.items() if name.startswith(starts)}
        values |= {"columnwise": int(training)} | ({"record_amax": int(training)} if "scaling" in inputs else {})
        outputs = _native.run("grouped_quantize", " ".join(f"{key}={value}" for key, value in values.items()), inputs)
        names = ("rowwise", "rowwise.scale_inv", "columnwise", "columnwise.scale_inv")
        return _weights.Copies(dict(zip(names, outputs, strict=False)), [])


_add_separate_outside_graph = torch._compile._disable_dynamo(ExpertRequest._add_separate)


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


class GroupedLinear(Grouped):
    """Applies expert i's weight and bias to the i-th run of rows, whose length is `m_splits[i]`.

    The parameters are `weight0`, `bias0` and so on, or with the `single_grouped` flags the stacks `weight` and `bias`.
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

    def _buffered(self, x: Tensor, argument: str, buffer: Tensor | None) -> Tensor:
        if buffer is None:
            return x
        wanted, got = ((list(each.shape), each.dtype, each.device) for each in (x, buffer))
        _checks.require(got == wanted, self, f"the shape, dtype and device of {argument}", str(wanted), got)
        passed: Tensor = _Buffered.apply(x, {argument: buffer})
        return passed

    def forward(
        self,
        inp: Tensor,
        m_splits: Counts,
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Any:
        """Rows after the last expert's give zeros. With `return_bias` the result is (out, a list of biases)."""
        request = ExpertRequest("grouped_linear", self._buffered(inp, "dgrad_out", dgrad_out), is_first_microbatch)
        request.name = self.name
        request.backlog = self._delaying_backlog() if self.delay_wgrad_compute else None
        request.add_counts(self, m_splits, self.num_gemms)
        biases = self._look_up(self.bias_names) if self.use_bias or self.return_bias else []
        bias = None
        if self.use_bias and not self.return_bias:
            bias = biases[0] if self.single_grouped_bias else torch.stack(biases)
        request.add_experts("", self._look_up(self.weight_names), bias, self._scaling[0], self.fuse_wgrad_accumulation)
        y = self._buffered(request.run(self._visits)[0], "out", out)
        if not self.return_bias:
            return y
        if self.single_grouped_bias:
            biases = list(biases[0].unbind()) if self.use_bias else biases * self.num_gemms
        return y, [each.to(y.dtype) for each in biases]

    def extra_repr(self) -> str:
        return f"{self.num_gemms}, {self.in_features}, {self.out_features}, bias={self.use_bias}"


class GroupedMLP(Grouped):
    """fc2(activation(fc1(x))) with each expert's weights on its run of rows, in one call.

    The parameters are stacks whose first axis is the expert. Activations are those of `LayerNormMLP`.
    """

    fc1_weight: Tensor
    fc1_bias: Tensor
    fc2_weight: Tensor
    fc2_bias: Tensor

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
        self.activation = _checks.one_of(self, "activation", activation, _UNGATED + _GATED)
        self.activation_params = dict(activation_params or {})
        allowed = _CLAMP_PARAMETERS if activation == "clamped_swiglu" else ()
        known = all(key in allowed for key in self.activation_params)
        _checks.require(known, self, "activation_params", f"among {allowed} for {activation}", activation_params)
        self.use_bias = bias
        self.init_method = init_method
        self.output_layer_init_method = output_layer_init_method
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        for layer, shape in self._shapes(ffn_hidden_size).items():
            self._new_parameter(f"{layer}_weight", (num_experts, *shape), params_dtype, device)
            if bias:
                self._new_parameter(f"{layer}_bias", (num_experts, shape[0]), params_dtype, device)
            else:
                self._new_bias(f"{layer}_bias", 0, False, params_dtype, device)
        self._finish_construction(device)

    def _shapes(self, width: int) -> dict[str, tuple[int, int]]:
        """Those of the weights of one MLP with this activation."""
        return {"fc1": (width * (1 + (self.activation in _GATED)), self.hidden_size), "fc2": (self.hidden_size, width)}

    def _initialize(self) -> None:
        for stack, method in (self.fc1_weight, self.init_method), (self.fc2_weight, self.output_layer_init_method):
            self._initialize_weight(stack, _each_matrix(method), self.get_rng_state_tracker)
        self.fc1_bias.zero_()
        self.fc2_bias.zero_()

    def _add_activation(self, request: Request) -> None:
        request.options.append(f"activation={self.activation}")
        request.options += [f"{key}={float(value)}" for key, value in self.activation_params.items()]

    def _add_to(self, request: ExpertRequest, prefix: str) -> None:
        layers = ("fc1.", self.fc1_weight, self.fc1_bias), ("fc2.", self.fc2_weight, self.fc2_bias)
        for (layer, weight, bias), state in zip(layers, self._scaling, strict=True):
            own = bias if self.use_bias else None
            request.add_experts(prefix + layer, [weight], own, state, self.fuse_wgrad_accumulation)
        self._add_activation(request)

    def forward(self, inp: Tensor, m_splits: Counts, is_first_microbatch: bool | None = None) -> Tensor:
        """Rows after the last expert's give zeros."""
        request = ExpertRequest("grouped_mlp", inp, is_first_microbatch)
        request.name = self.name
        request.add_counts(self, m_splits, self.num_experts)
        self._add_to(request, "")
        return request.run(self._visits)[0]

    def extra_repr(self) -> str:
        sizes = f"{self.num_experts}, {self.hidden_size}, {self.ffn_hidden_size}"
        return f"{sizes}, activation={self.activation}, bias={self.use_bias}"
