"""Linear and LayerNormLinear."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo import _checks
from octavo._docstrings import with_arguments
from octavo._spec.layers import Branch
from octavo.pytorch._call.prepared import repeat
from octavo.pytorch._call.request import LinearLayer, Request, RngTracker
from octavo.pytorch._call.sharding import Cut
from octavo.pytorch._layers import arguments, fp8_ends
from octavo.pytorch._layers.module import Device, InitMethod, Module
from octavo.pytorch._layers.norm import NormedModule

Split = Sequence[str] | Mapping[str, int] | None


class Projection(Module):
    """One GEMM, whose weight and bias may each be several parameters."""

    _takes_gathered_codes = True
    fuse_wgrad_accumulation: bool

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        return_bias: bool,
        parallel_mode: str | None,
        init_method: InitMethod,
        tracker: RngTracker,
        tracker_name: str | None,
        name: str | None,
    ) -> None:
        super().__init__(gemms=1, name=name)
        _checks.one_of(self, "parallel_mode", str(parallel_mode), ("None", "column", "row"))
        self.in_features = _checks.size(self, "in_features", in_features, least=0)
        self.out_features = _checks.size(self, "out_features", out_features, least=0)
        self.use_bias = bias
        self.return_bias = return_bias
        self.parallel_mode = parallel_mode
        self.init_method = init_method
        self.get_rng_state_tracker = tracker
        self.rng_tracker_name = tracker_name

    def _split_rows(self, split: Split) -> dict[str, int]:
        """The rows of each part, by the prefix of its parameters' names."""
        if split is None:
            return {"": self.out_features}
        _checks.require(len(split) > 0 and not isinstance(split, str), self, "parameters_split", "some names", split)
        sizes = split if isinstance(split, Mapping) else dict.fromkeys(split, self.out_features // len(split))
        rows = {name.rstrip("_") + "_": _checks.size(self, "parameters_split", size) for name, size in sizes.items()}
        fits = len(rows) == len(split) and sum(rows.values()) == self.out_features
        _checks.require(fits, self, "parameters_split", f"distinct names that share {self.out_features} rows", split)
        return rows

    def _take_share(self, rows: dict[str, int], sections: Sequence[int]) -> dict[str, int]:
        """This rank's rows. `sections` are those of a single weight that are each cut apart, such as Q, K and V."""
        if self.parallel_mode == "row":
            self.in_features = self._share("in_features", self.in_features)
            self._cut(**{prefix + "weight": Cut(1, (self.in_features,)) for prefix in rows})
            return rows
        self.out_features = self._share("out_features", self.out_features)
        for prefix, count in rows.items():
            cut = Cut(0, tuple(self._share("parameters_split", size) for size in sections or [count]))
            self._cut(**{prefix + "weight": cut, prefix + "bias": cut})
        return {prefix: self._share("parameters_split", count) for prefix, count in rows.items()}

    def _new_weights(self, split: Split, dtype: torch.dtype | None, device: Device, sections: Sequence[int]) -> None:
        rows = self._take_share(self._split_rows(split), sections)
        whole = len(rows) == 1 or not self.fuse_wgrad_accumulation
        _checks.require(whole, self, "fuse_wgrad_accumulation", "False for split or unfused QKV parameters", True)
        self.weight_names = [prefix + "weight" for prefix in rows]
        self.bias_names = [prefix + "bias" for prefix in rows]
        for name, count in zip(self.weight_names, rows.values(), strict=True):
            self._new_parameter(name, (count, self.in_features), dtype, device)
        for name, count in zip(self.bias_names, rows.values(), strict=True):
            self._new_bias(name, count, self.use_bias, dtype, device)
        self._finish_construction(device)

    def _initialize(self) -> None:
        for weight, bias in zip(self.weight_names, self.bias_names, strict=True):
            tracker = self.get_rng_state_tracker
            self._initialize_weight(getattr(self, weight), self.init_method, tracker, self.rng_tracker_name)
            getattr(self, bias).zero_()

    def _biases(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.bias_names]

    def _describe(self, request: Request, name: str, add_bias: bool = True) -> Branch:
        weights = [getattr(self, weight) for weight in self.weight_names]
        biases = self._biases() if add_bias and self.use_bias else []
        linear = LinearLayer(name, weights, self._scaling[0], self.fuse_wgrad_accumulation, False, self.name or "")
        request.add_linear(linear, biases)
        return Branch(None, (self._linear(request, name, self.parallel_mode),))

    def _returned_bias(self, wanted: bool) -> Tensor | None:
        if not wanted:
            return None
        biases = self._biases()
        return biases[0] if len(biases) == 1 else torch.cat(biases)

    def _forward(
        self, inp: Tensor, is_first_microbatch: bool | None, return_normed: bool, fp8_output: bool, fp8_grad: bool
    ) -> Any:
        bias, is_usual = self._returned_bias(self.return_bias), not (fp8_output or fp8_grad)
        found = repeat(self._caller, Module, self, inp, is_first_microbatch, return_normed) if is_usual else None
        if isinstance(found, tuple):
            return self._branch_results(found, bias)
        request = Request("linear", "x", inp, is_first_microbatch)
        request.prepare = found
        if self.return_bias:
            request.undescribed = self._biases()
        if inp.dim() == 0 or inp.shape[-1] != self.in_features:
            _checks.require(False, self, "the input's shape", f"[..., {self.in_features}]", list(inp.shape))
        branch = self._describe(request, "", add_bias=not self.return_bias)
        if fp8_grad:
            fp8_ends.cast_input_gradient(request)
        result = self._run_branch(request, branch.blocks(return_normed), bias)
        return fp8_ends.cast_output(request, result) if fp8_output else result

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.use_bias}"


@with_arguments(arguments.LAYER)
class Linear(Projection):
    """A linear layer, `y = x W^T + b`, whose products are quantized inside `autocast`.

    It has three GEMMs: one for the result, one for the input's gradient and one for the weight's. Its parameters are
    those of `torch.nn.Linear`: `weight` [out_features, in_features] and `bias` [out_features]. Any sizes work under any
    recipe.

    Args:
        {in_features, out_features, sequence_parallel, fuse_wgrad_accumulation, tp_group, tp_size}
        {get_rng_state_tracker, rng_tracker_name, init_method, bias, return_bias, params_dtype, parallel_mode}
        {parameters_split, device, ub_overlap_ag, ub_overlap_rs, ub_overlap_rs_dgrad, ub_bulk_dgrad, ub_bulk_wgrad}
        {ub_name, delay_wgrad_compute, symmetric_ar_type, save_original_input, name}

    Example:
        ```python
        layer = te.Linear(32, 16, device="cpu")
        with te.autocast():
            y = layer(torch.randn(4, 32))
        y.sum().backward()
        assert y.shape == (4, 16) and layer.weight.grad.shape == (16, 32)
        ```
    """

    def __init__(
        self,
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
        parameters_split: Split = None,
        device: Device = None,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        save_original_input: bool = False,
        name: str | None = None,
        *,
        _sections: Sequence[int] = (),
    ) -> None:
        tracker = (get_rng_state_tracker, rng_tracker_name)
        super().__init__(in_features, out_features, bias, return_bias, parallel_mode, init_method, *tracker, name)
        self._join(tp_group, tp_size, sequence_parallel, splits=parallel_mode is not None)
        self._overlap(ub_overlap_ag, ub_overlap_rs, ub_overlap_rs_dgrad)
        self.delay_wgrad_compute = delay_wgrad_compute
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self._new_weights(parameters_split, params_dtype, device, _sections)

    @with_arguments(arguments.CALL)
    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Any:
        """Computes `inp W^T + b`.

        Args:
            inp: The input, [..., in_features].
            {is_first_microbatch, fp8_output, fp8_grad}

        Returns:
            The result, [..., out_features]. With `return_bias` it is the pair `(inp W^T, b)`.
        """
        return self._forward(inp, is_first_microbatch, False, fp8_output, fp8_grad)


@with_arguments(arguments.LAYER)
class LayerNormLinear(Projection, NormedModule):
    """A norm and a linear layer in one call: `y = norm(x) W^T + b`.

    Inside `autocast` the norm writes its output in the quantized form that the GEMM reads. The parameters are
    `layer_norm_weight` and `layer_norm_bias` [in_features], `weight` [out_features, in_features] and `bias`
    [out_features]. An RMSNorm has no `layer_norm_bias`.

    Args:
        {in_features, out_features, eps, sequence_parallel, fuse_wgrad_accumulation, tp_group, tp_size}
        {get_rng_state_tracker, init_method, bias, normalization, return_bias, params_dtype}
        parallel_mode: With `"column"`, each rank of tensor parallelism computes some of the output features. With None
            the weight stays whole. `"row"` is refused on several ranks, since the norm needs all features.
        {return_layernorm_output, return_layernorm_output_gathered, parameters_split, zero_centered_gamma, device}
        {ub_overlap_ag, ub_overlap_rs, ub_overlap_rs_dgrad, ub_bulk_wgrad, ub_bulk_dgrad, ub_name, delay_wgrad_compute}
        {symmetric_ar_type, name}

    Example:
        ```python
        layer = te.LayerNormLinear(32, 16, normalization="RMSNorm", return_layernorm_output=True, device="cpu")
        y, normed = layer(torch.randn(4, 32))
        torch.testing.assert_close(y, normed @ layer.weight.T + layer.bias)
        ```
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: RngTracker = None,
        init_method: InitMethod = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        parameters_split: Split = None,
        zero_centered_gamma: bool = False,
        device: Device = None,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        name: str | None = None,
        *,
        _sections: Sequence[int] = (),
    ) -> None:
        tracker = (get_rng_state_tracker, None)
        super().__init__(in_features, out_features, bias, return_bias, parallel_mode, init_method, *tracker, name)
        self._join(tp_group, tp_size, sequence_parallel, splits=parallel_mode is not None)
        self._overlap(ub_overlap_ag, ub_overlap_rs, ub_overlap_rs_dgrad)
        self.delay_wgrad_compute = delay_wgrad_compute
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.return_layernorm_output = return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        whole = self._split is None or parallel_mode != "row"
        _checks.require(whole, self, "parallel_mode", "None or column, since a norm needs all features", parallel_mode)
        self._new_norm(in_features, normalization, eps, zero_centered_gamma, params_dtype, device)
        self._new_weights(parameters_split, params_dtype, device, _sections)

    def _initialize(self) -> None:
        self._initialize_norm()
        super()._initialize()

    def _describe(self, request: Request, name: str, add_bias: bool = True) -> Branch:
        return Branch(self._describe_norm(request, name), super()._describe(request, name, add_bias).body)

    @with_arguments(arguments.CALL)
    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Any:
        """Computes `norm(inp) W^T + b`.

        Args:
            inp: The input, [..., in_features].
            {is_first_microbatch, fp8_output, fp8_grad}

        Returns:
            The result, [..., out_features]. With `return_bias` or `return_layernorm_output` it is a tuple of the
            result, then the bias if that is asked for, and then the norm's output if that is.
        """
        return self._forward(inp, is_first_microbatch, self.return_layernorm_output, fp8_output, fp8_grad)
