"""The descriptions of the arguments that several layers share, as tables for `with_arguments`."""

LAYER = """
in_features: The size of the input's last axis.
out_features: The size of the result's last axis.
hidden_size: The size of the last axis of the input and of the result.
ffn_hidden_size: The width of the MLP after its activation. Under a gated activation, fc1 has twice as many
    rows.
device: Where the parameters are made. The default is the device of an enclosing `torch.device` context, or
    else CUDA if there is a GPU, or else the CPU. On `"meta"` they have no memory until you call
    `reset_parameters()`.
params_dtype: The parameters' dtype: float32, float16 or bfloat16. The default is PyTorch's default dtype.
bias: Whether each linear layer has a bias, which starts at 0. Without one, the attribute is an empty
    tensor.
return_bias: Returns the last linear layer's bias after the result, instead of adding it.
init_method: A function that fills a weight in place. The default draws from a normal distribution with mean
    0 and standard deviation 0.023.
output_layer_init_method: The same, for the weights that produce the output: an MLP's fc2 and an attention's
    `proj`. Its default is that normal distribution too, whatever `init_method` is.
get_rng_state_tracker: A function that returns a `CudaRNGStatesTracker`. The initial weights, and attention
    dropout if the layer has any, are then drawn from the tracker's stream `model-parallel-rng`.
rng_tracker_name: The name of another stream of that tracker, from which to draw the initial weights.
name: The name by which a `CustomRecipe` knows this layer.
normalization: `"LayerNorm"` or `"RMSNorm"`.
eps: What the norm adds to the variance, or in an RMSNorm to the mean square, inside the root.
layernorm_epsilon: What a norm adds to the variance, or in an RMSNorm to the mean square, inside the root.
zero_centered_gamma: Makes the norm multiply by 1 + its weight. The weight then starts at 0 instead of 1.
return_layernorm_output: Also returns the norm's output, as the last result.
return_layernorm_output_gathered: Under sequence parallelism, makes `return_layernorm_output` give the
    tokens of all ranks instead of this rank's.
parameters_split: Cuts the weight and the bias by rows into several parameters, named `<name>_weight` and
    `<name>_bias`. Give a sequence of names for equal parts, or a mapping from names to numbers of rows. The
    product is still one GEMM.
activation: One of `"gelu"` (in its tanh form), `"qgelu"` (`x * sigmoid(1.702 x)`), `"relu"`, `"srelu"`
    (ReLU squared) and `"silu"`, or a gated one: `"geglu"`, `"qgeglu"`, `"reglu"`, `"sreglu"`, `"swiglu"`,
    `"glu"` (with a sigmoid) or `"clamped_swiglu"`. A gated activation applies its function to the first
    half of fc1's outputs, and multiplies by the second half.
activation_params: The constants of `"clamped_swiglu"`, as a dict with any of the keys `limit` (7 by
    default), `alpha` (1.702) and `glu_linear_offset` (1). For the halves a and b, and with
    `c = min(a, limit)`, it computes `c * sigmoid(alpha * c) * (clamp(b, -limit, limit) +
    glu_linear_offset)`.
save_hidden_in_fp8: Keeps fc1's output in FP8 until the backward pass, at half the memory of 16 bits. The
    backward pass then sees it rounded.
fuse_wgrad_accumulation: Adds each weight's gradient into `weight.main_grad` and not into `weight.grad`. You
    create that tensor before the forward pass: contiguous, of the weight's shape, and usually in FP32.
delay_wgrad_compute: Leaves the weights' gradients out of the backward pass. `backward_dw()` computes them
    later.
tp_group: The process group of tensor parallelism. Give the sizes of the whole layer; each rank's parameters
    hold its share.
tp_size: The number of ranks of tensor parallelism, if the group comes later, through
    `set_tensor_parallel_group`. Beside a `tp_group`, the group's size counts instead.
parallel_mode: How tensor parallelism splits the weight. With `"column"` each rank computes some of the
    output features. With `"row"` each rank takes some of the input features, and the results are summed
    over the ranks. With None the weight stays whole.
set_parallel_mode: Splits the layer over the ranks of tensor parallelism, as a column layer followed by a
    row layer. It must be True if there are several ranks.
sequence_parallel: Under tensor parallelism, also splits the first axis of the tokens among the ranks. That
    axis is gathered before a column layer and scattered after a row layer.
ub_tp_comm_overlap: Lets the other `ub_*` arguments take effect.
ub_overlap_ag: Under `sequence_parallel`, multiplies each rank's tokens while the next rank's arrive: the input
    of a column layer, and the output gradient of a row layer. See docs/distributed.md.
ub_overlap_rs: Under `sequence_parallel`, a row layer sends each rank its product while it computes the next.
ub_overlap_rs_dgrad: The same for the input gradient of a column layer.
ub_bulk_dgrad: No effect. The input is always gathered again beside the input gradient's GEMM.
ub_bulk_wgrad: No effect. The input gradient is always summed beside the weight gradient's GEMM.
ub_name: No effect.
symmetric_ar_type: No effect. It is accepted for programs written for Transformer Engine.
save_original_input: No effect. It is accepted for programs written for Transformer Engine.
seq_length: No effect. Each call may have another length.
micro_batch_size: No effect. Each call may have another batch size.
"""

ATTENTION = """
num_attention_heads: The number of query heads.
kv_channels: The size of each head. The default is `hidden_size // num_attention_heads`.
num_gqa_groups: The number of heads of keys and values, which must divide `num_attention_heads`. Each serves
    a group of query heads. By default there are as many as query heads.
attention_dropout: The share of attention's probabilities that is dropped in training.
qkv_format: The layout of the tokens: `"sbhd"` for [sequence, batch, ...], `"bshd"` for
    [batch, sequence, ...], or `"thd"` for sequences that are packed one after another into [tokens, ...].
attn_mask_type: Which keys j a query i sees. `"no_mask"` hides none, `"causal"` keeps `j <= i`, and
    `"causal_bottom_right"` keeps `j <= i + keys - queries`. `"padding"`, `"padding_causal"` and
    `"padding_causal_bottom_right"` are the same three for padded sequences, and each call must then bring
    lengths or a mask. `"arbitrary"` needs an `attention_mask` in each call.
window_size: A pair (left, right): a query sees only that many keys to either side of the diagonal. -1 is no
    bound. Under a causal mask type the right side is always 0.
bottom_right_diagonal: Whether the diagonal of a window or of ALiBi ends at the last query and the last key,
    instead of starting at the first ones. None means True. A causal mask type fixes the diagonal itself.
attention_type: `"self"`, or `"cross"` if the keys and values come from another sequence than the queries.
layer_number: Counts from 1, and names this layer's part of a KV cache. Layers that use one
    `InferenceParams` need different numbers.
softmax_type: `"vanilla"`, or one with a sink. `"off-by-one"` adds 1 to the softmax's denominator.
    `"learnable"` adds `exp(softmax_offset[head])`, where `softmax_offset` is a parameter that starts at 0.
softcap: Bounds each scaled score s by replacing it with `softcap * tanh(s / softcap)`, before any bias or
    mask. It is from 0.001 to 1000, and None or 0 turns it off. It is also an attribute, which can be
    assigned.
fuse_qkv_params: Makes one parameter `weight` in place of `query_weight`, `key_weight` and `value_weight`,
    and likewise one bias. `fuse_wgrad_accumulation` and `quantized_model_init` need this.
qkv_weight_interleaved: The order of the rows under `fuse_qkv_params`. If True, each group has its query
    heads, then its key and then its value. If False, all queries come first, then all keys and then all
    values.
rotary_pos_interleaved: Makes RoPE turn neighbouring channels together, instead of pairing the first half of
    the turned channels with the second.
qk_norm_type: `"RMSNorm"`, `"LayerNorm"` or `"L2Normalization"` normalizes each head of the queries and of
    the keys. The last is `x / sqrt(sum(x^2) + eps)`, and has no parameters.
qk_norm_eps: The `eps` of that norm.
qk_norm_before_rope: Applies that norm before RoPE instead of after it.
cp_group: The process group of context parallelism, or None for none. On n ranks each sequence is cut into
    2n chunks, and rank r passes chunks r and `2n - 1 - r`; `distributed.context_positions` gives their
    positions. For `"a2a+p2p"` it is a list of two groups: the one that trades heads, and then the ring.
cp_global_ranks: No effect. The group knows its own ranks.
cp_stream: No effect. The group brings its own stream.
cp_comm_type: How the ranks of `cp_group` exchange data. `"p2p"` passes keys and values round a ring, and
    `"all_gather"` sends them all at once. With `"a2a"` the ranks trade their own tokens of all heads for
    all tokens of some heads. `"a2a+p2p"` does that within groups, and joins the groups by a ring.
"""

CALL = """
is_first_microbatch: Saves quantizing the weights again when several microbatches share them. True quantizes
    them and keeps the result, and False reuses that if they have not changed. None keeps nothing, unless an
    optimizer has `cast_weights`. Under `fuse_wgrad_accumulation`, the first gradient after True overwrites `main_grad`
    instead of adding to it.
fp8_output: In a quantized call, returns the result as a `QuantizedTensor` in E4M3. That is a further cast,
    with a scale of its own, and saves no time.
fp8_grad: In a quantized call, rounds the input's gradient to FP8. That too is a further cast, and saves no
    time.
m_splits: How many rows each expert has, as a list or as an int32 or int64 tensor. Counts may be 0. Rows
    after the last expert's are spare, and give zeros. Counts that are negative or exceed the rows raise
    `ValueError` if they are on the host, and give NaN if they are on a GPU.
hidden_states: The tokens, in the layer's layout: [sequence, batch, hidden_size] for `"sbhd"`,
    [batch, sequence, hidden_size] for `"bshd"`, or [tokens, hidden_size] for `"thd"`.
attention_mask: A boolean mask in which **True hides** a key, the opposite of Hugging Face's. It broadcasts
    to [batch, heads, queries, keys]. A mask of padding may also be [batch, keys], or a pair of such masks
    for the queries and the keys. It applies under every mask type. docs/attention.md lists all its forms.
attn_mask_type: The mask type for this call, in place of the layer's.
window_size: The window for this call, in place of the layer's.
bottom_right_diagonal: The diagonal for this call, in place of the layer's.
cu_seqlens_q: The running sums of the sequences' true lengths, from 0, as int32 [batch + 1]. The layout
    `"thd"` needs them. In the others they say where each sequence's padding begins.
cu_seqlens_kv: The same for the keys and values. In self attention they default to the queries'.
cu_seqlens_q_padded: In `"thd"`, where each sequence starts if gaps separate them, as int32 [batch + 1].
cu_seqlens_kv_padded: The same for the keys and values. In self attention they default to the queries'.
core_attention_bias_type: `"no_bias"`; `"post_scale_bias"` or `"pre_scale_bias"`, which add
    `core_attention_bias` to the scores after or before they are scaled; or `"alibi"`, which subtracts each
    head's slope times a key's distance from the diagonal.
core_attention_bias: A floating-point tensor that broadcasts to [batch, heads, queries, keys]. Give it
    exactly for `"post_scale_bias"` and `"pre_scale_bias"`. An entry of `-inf` hides its key. It is not
    available in `"thd"`.
alibi_slopes: For `"alibi"`, slopes of shape [heads] or [batch, heads] in place of ALiBi's usual ones.
inference_params: A KV cache, `InferenceParams`, on which `pre_step` has been called. The new keys and
    values are appended to it, and the queries see their sequence's whole past. Such a call has no
    gradients.
rotary_pos_emb: The angles of RoPE, as `RotaryPositionEmbedding` gives them, or a pair of such tables for
    the queries and the keys.
max_seqlen_q: No effect. The kernels read the lengths on the device.
max_seqlen_kv: No effect.
checkpoint_core_attention: No effect. Attention never keeps its matrix of scores.
fast_zero_fill: No effect. It is accepted for programs written for Transformer Engine.
pad_between_seqs: No effect. The padded offsets say whether there are gaps.
"""

ROUTING = """
topk: How many experts each token goes to.
score_function: How logits become scores: `"softmax"`, `"sigmoid"` or `"sqrtsoftplus"`. Under softmax the
    largest logits are chosen, and their probabilities are the softmax over the chosen ones. Under the other
    two the largest scores are chosen, and are divided by their sum if `topk` is above 1.
use_pre_softmax: Takes the softmax over all experts instead, so that the chosen probabilities need not add
    up to 1.
num_groups: With `group_topk`, the number of equal runs into which the experts are cut.
group_topk: Lets a token choose only from its best so many groups. A group ranks by the sum of its best
    `topk // group_topk` scores. None sets no such limit.
scaling_factor: Multiplies the chosen probabilities. None means 1.
"""

LOSS = """
target: The right class of each token, as int64 or int32 ids of shape [...]. An id outside the vocabulary
    raises `ValueError` on the CPU. On a GPU it makes that token's loss and gradient NaN.
label_smoothing: The share of the target's weight, from 0 to 1, that is spread evenly over the whole
    vocabulary.
reduce_loss: Gives the mean over the targets that are not ignored, or 0 if there are none, instead of a loss
    for each token.
ignore_idx: The target that marks a token to leave out. Its loss and its gradient are 0.
"""
