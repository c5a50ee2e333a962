"""LayerNormMLP."""

from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from octavo import _checks
from octavo._docstrings import with_arguments
from octavo._spec.blocks import GATED, activation_block, check_activation
from octavo._spec.layers import Branch
from octavo._spec.settings import role_name
from octavo.pytorch._call.prepared import repeat
from octavo.pytorch._call.request import LinearLayer, Request, RngTracker
from octavo.pytorch._call.sharding import Cut
from octavo.pytorch._layers import arguments
from octavo.pytorch._layers.module import Device, InitMethod, Module
from octavo.pytorch._layers.norm import NormedModule


@with_arguments(arguments.LAYER)
class LayerNormMLP(NormedModule):
    """A norm and an MLP in one call: `y = fc2(activation(fc1(norm(x))))`.

    Inside `autocast` both linear layers are quantized. The parameters are:

    - `layer_norm_weight` and, unless the norm is an RMSNorm, `layer_norm_bias`, each [hidden_size];
    - `fc1_weight` [rows, hidden_size] and `fc1_bias` [rows], where rows is `ffn_hidden_size`, or twice that under a
      gated activation;
    - `fc2_weight` [hidden_size, ffn_hidden_size] and `fc2_bias` [hidden_size].

    Args:
        {hidden_size, ffn_hidden_size, eps, sequence_parallel, return_bias, get_rng_state_tracker, tp_group, tp_size}
        {init_method, bias, normalization, activation, activation_params, output_layer_init_method}
        {fuse_wgrad_accumulation, params_dtype, return_layernorm_output, return_layernorm_output_gathered, seq_length}
        {micro_batch_size, set_parallel_mode, zero_centered_gamma, device, ub_overlap_ag, name, ub_overlap_rs}
        {ub_overlap_rs_dgrad, ub_bulk_dgrad, ub_bulk_wgrad, delay_wgrad_compute, symmetric_ar_type}
        checkpoint: Keeps no activations, and runs the forward pass again in the backward pass.
        {save_hidden_in_fp8}

    Example:
        ```python
        mlp = te.LayerNormMLP(32, 64, activation="swiglu", device="cpu")
        with te.autocast():
            y = mlp(torch.randn(4, 32))
        assert y.shape == (4, 32) and mlp.fc1_weight.shape == (128, 32)
        ```
    """

    _takes_gathered_codes = True

    fc1_weight: Tensor
    fc1_bias: Tensor
    fc2_weight: Tensor
    fc2_bias: Tensor

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        return_bias: bool = False,
        get_rng_state_tracker: RngTracker = None,
        tp_group: Any = None,
        tp_size: int = 1,
        init_method: InitMethod = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        activation_params: dict[str, float] | None = None,
        output_layer_init_method: InitMethod = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        set_parallel_mode: bool = False,
        zero_centered_gamma: bool = False,
        device: Device = None,
        ub_overlap_ag: bool = False,
        name: str | None = None,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        checkpoint: bool = False,
        *,
        save_hidden_in_fp8: bool = False,
    ) -> None:
        super().__init__(gemms=2, name=name)
        self._join(tp_group, tp_size, sequence_parallel)
        self._overlap(ub_overlap_ag, ub_overlap_rs, ub_overlap_rs_dgrad)
        _checks.require(set_parallel_mode or self.tp_size == 1, self, "set_parallel_mode", "True on many ranks", False)
        self.delay_wgrad_compute = delay_wgrad_compute
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.hidden_size = _checks.size(self, "hidden_size", hidden_size)
        self.ffn_hidden_size = _checks.size(self, "ffn_hidden_size", ffn_hidden_size)
        check_activation(self, activation, activation_params)
        self.activation = activation
        self.activation_params = {key: float(value) for key, value in (activation_params or {}).items()}
        self.use_bias = bias
        self.return_bias = return_bias
        self.return_layernorm_output = return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self.checkpoint = checkpoint
        self.save_hidden_in_fp8 = save_hidden_in_fp8
        self.init_method = init_method
        self.output_layer_init_method = output_layer_init_method
        self.get_rng_state_tracker = get_rng_state_tracker

        ffn_hidden_size = self._share("ffn_hidden_size", ffn_hidden_size)
        fc1 = Cut(0, (ffn_hidden_size,) * (2 if activation in GATED else 1))
        self._cut(fc1_weight=fc1, fc1_bias=fc1, fc2_weight=Cut(1, (ffn_hidden_size,)))
        fc1_rows = sum(fc1.sections)
        self._new_norm(hidden_size, normalization, eps, zero_centered_gamma, params_dtype, device)
        self._new_parameter("fc1_weight", (fc1_rows, hidden_size), params_dtype, device)
        self._new_bias("fc1_bias", fc1_rows, bias, params_dtype, device)
        self._new_parameter("fc2_weight", (hidden_size, ffn_hidden_size), params_dtype, device)
        self._new_bias("fc2_bias", hidden_size, bias, params_dtype, device)
        self._finish_construction(device)

    def _initialize(self) -> None:
        self._initialize_norm()
        self._initialize_weight(self.fc1_weight, self.init_method, self.get_rng_state_tracker)
        self._initialize_weight(self.fc2_weight, self.output_layer_init_method, self.get_rng_state_tracker)
        self.fc1_bias.zero_()
        self.fc2_bias.zero_()

    def _can_fuse(self) -> bool:
        return not self.checkpoint

    def _describe(self, request: Request, add_bias: bool = True) -> Branch:
        norm, accumulates = self._describe_norm(request, "fc1"), self.fuse_wgrad_accumulation
        fc1_biases = [self.fc1_bias] if self.use_bias else ()
        fc2_biases = [self.fc2_bias] if self.use_bias and add_bias else ()
        fc1, fc2 = (role_name(self.name, "fc1"), role_name(self.name, "fc2")) if self.name else ("fc1", "fc2")
        request.add_linear(LinearLayer("fc1", [self.fc1_weight], self._scaling[0], accumulates, False, fc1), fc1_biases)
        request.add_linear(LinearLayer("fc2", [self.fc2_weight], self._scaling[1], accumulates, False, fc2), fc2_biases)
        activation = activation_block(self.activation, self.activation_params, "", bool(self.save_hidden_in_fp8))
        return Branch(norm, (self._linear(request, "fc1", "column"), activation, self._linear(request, "fc2", "row")))

    def _forward(self, inp: Tensor, is_first_microbatch: bool | None) -> Any:
        found = repeat(self._caller, Module, self, inp, is_first_microbatch)
        bias = self.fc2_bias if self.return_bias else None
        if isinstance(found, tuple):
            return self._branch_results(found, bias)
        request = Request("mlp", "x", inp, is_first_microbatch)
        request.prepare, request.undescribed = found, () if bias is None else (bias,)
        branch = self._describe(request, add_bias=not self.return_bias)
        blocks = branch.blocks(self.return_layernorm_output)
        return self._run_branch(request, blocks, bias)

    @with_arguments(arguments.CALL)
    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        """Computes `fc2(activation(fc1(norm(inp))))`. It adds no residual.

        Args:
            inp: The input, [..., hidden_size].
            {is_first_microbatch}

        Returns:
            The result, shaped like the input. With `return_bias` or `return_layernorm_output` it is a tuple of the
            result, then `fc2_bias` if that is asked for, and then the norm's output if that is.
        """
        if self.checkpoint and torch.is_grad_enabled():
            return torch.utils.checkpoint.checkpoint(self._forward, inp, is_first_microbatch, use_reentrant=False)
        return self._forward(inp, is_first_microbatch)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, {self.ffn_hidden_size}, activation={self.activation}, bias={self.use_bias}"
