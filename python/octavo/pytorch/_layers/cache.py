"""InferenceParams: the KV caches of a model's layers, and which sequence owns which pages."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo import _checks
from octavo._spec.attention import Scores
from octavo._spec.ops import DotProductAttention
from octavo.pytorch._bridge.native import is_capturing
from octavo.pytorch._call.function import without_gradient
from octavo.pytorch._call.request import Request
from octavo.pytorch._call.run import run
from octavo.pytorch._layers.cache_uses import Uses
from octavo.pytorch._layers.masks import Lengths, batch_and_length
from octavo.pytorch._layers.module import Device, resolve_device

_PADDING = 8  # of a head in the cache
_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn)


class _Cache(NamedTuple):
    keys: Tensor
    values: Tensor
    scales: Tensor | None


def _refuse_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise RuntimeError("InferenceParams: run one step, or call allocate_memory, before capturing a CUDA graph")


class InferenceParams:
    """A KV cache: the keys and values of earlier tokens, for generating text step by step.

    Before each step call `pre_step`, and then call the layers with this cache as `inference_params`. Each layer needs
    its own `layer_number`. The new tokens see their sequence's whole past, and the layers shift RoPE by its length.
    Lengths live on the device, so a CUDA graph of one step serves all steps of its shape. docs/inference.md is the
    guide.

    Args:
        max_batch_size: The most sequences in a step.
        max_sequence_length: The most tokens in a sequence.
        num_heads_kv: The number of heads of keys and values.
        head_dim_k: The size of a key's head.
        dtype: The layers' dtype, or `torch.float8_e4m3fn` to store the cache in FP8. FP8 keeps a scale for each head of
            each token, and needs no calibration.
        head_dim_v: The size of a value's head. The default is `head_dim_k`.
        is_paged: Lets sequences take pages from a shared pool as they grow, instead of each having room for its full
            length.
        total_num_pages: With `is_paged`, the size of the pool. By default it can hold all sequences at their full
            length.
        page_size: The tokens in a page. Give it exactly if `is_paged` is set.
        max_ctx_len: No effect. Each call has its own length.
        qkv_format: No effect. Each call has its own layout.
        custom_cache_manager: Not supported. Giving one raises `NotImplementedError`.

    Example:
        ```python
        layer = te.TransformerLayer(32, 64, 4, attn_input_format="bshd", layer_number=1, device="cpu").eval()
        cache = te.InferenceParams(1, 16, num_heads_kv=4, head_dim_k=8, dtype=torch.float32)
        x = torch.randn(1, 6, 32)
        with torch.no_grad():
            cache.pre_step({"ann": 5})  # the prompt
            layer(x[:, :5], inference_params=cache)
            cache.pre_step({"ann": 1})  # one more token
            torch.testing.assert_close(layer(x[:, 5:], inference_params=cache), layer(x)[:, 5:])
        ```
    """

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int,
        head_dim_k: int,
        dtype: torch.dtype,
        head_dim_v: int | None = None,
        is_paged: bool = False,
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        custom_cache_manager: Any = None,
    ) -> None:
        _checks.not_yet(self, custom_cache_manager=custom_cache_manager)
        _checks.require(dtype in _DTYPES, self, "dtype", "float32, float16, bfloat16 or float8_e4m3fn", dtype)
        _checks.one_of(self, "qkv_format", qkv_format, ("sbhd", "bshd", "thd"))
        self.max_batch_size = _checks.size(self, "max_batch_size", max_batch_size)
        self.max_sequence_length = _checks.size(self, "max_sequence_length", max_sequence_length)
        self.num_heads_kv = _checks.size(self, "num_heads_kv", num_heads_kv)
        self.head_dim_k = _checks.size(self, "head_dim_k", head_dim_k)
        self.head_dim_v = head_dim_k if head_dim_v is None else _checks.size(self, "head_dim_v", head_dim_v)
        self.dtype = dtype
        self.is_paged = is_paged
        paging = (page_size, total_num_pages)
        fits = page_size is not None if is_paged else paging == (None, None)
        _checks.require(fits, self, "page_size and total_num_pages", "given with is_paged, and only then", paging)
        self.page_size = _checks.size(self, "page_size", max_sequence_length if page_size is None else page_size)
        self._width = -(-max_sequence_length // self.page_size)
        pages = max_batch_size * self._width if total_num_pages is None else total_num_pages
        self.total_num_pages = _checks.size(self, "total_num_pages", pages)
        self._caches: dict[int, _Cache] = {}
        self._maps: dict[torch.device, tuple[Tensor, Tensor]] = {}
        self._steps: dict[torch.device, Tensor] = {}  # the spans, and then the running sums of the new tokens
        self._enclosing_number: int | None = None  # that of the TransformerLayer that is running
        self.reset()

    def reset(self) -> None:
        """Releases every sequence. The memory stays, and so CUDA graphs stay valid."""
        self.sequences: OrderedDict[Hashable, int] = OrderedDict()  # their lengths after the present step
        self._pages: dict[Hashable, list[int]] = {}
        self._histories: dict[Hashable, Tensor] = {}  # empty, and tied to what a sequence's keys came from
        self._free = list(range(self.total_num_pages))[::-1]
        self.pre_step({})

    def pre_step(self, step_dict: Mapping[Any, int]) -> None:
        """Announces the next step, and makes room for its tokens.

        Args:
            step_dict: Maps each sequence's id to its number of new tokens, in the order of the batch. An id is any
                hashable value. A new one starts a sequence, and sequences that are left out are released.

        Raises:
            ValueError: If the step does not fit. The cache is then unchanged.
        """
        counts = {
            key: _checks.size(self, f"the count of sequence {key!r}", count, 0) for key, count in step_dict.items()
        }
        lengths = OrderedDict((key, self.sequences.get(key, 0) + count) for key, count in counts.items())
        needs = {key: -(-length // self.page_size) for key, length in lengths.items()}
        self._check_room(lengths, sum(needs.values()))
        moved = list(lengths) != list(self.sequences)
        for key in [key for key in self._pages if key not in lengths]:
            self._free += self._pages.pop(key)
            self._histories.pop(key, None)
        for key, need in needs.items():
            pages = self._pages.setdefault(key, [])
            moved |= len(pages) < need
            pages += [self._free.pop() for _ in range(need - len(pages))]
        self.sequences, self._counts = lengths, list(counts.values())
        self._uses = Uses()
        for device in self._maps:
            self._upload(device, moved)

    def _repeat_step(self) -> None:
        """Lets every layer store the present step's keys again."""
        self._uses = Uses()

    def _undo_step(self, lengths: Mapping[Any, int] | None = None) -> None:
        """Forgets the new tokens of a step that failed half-way, whose keys some layers lack, or all past `lengths`."""
        for key, count in zip(list(self.sequences), self._counts, strict=True):
            self.sequences[key] = self.sequences[key] - count if lengths is None else lengths.get(key, 0)
            while len(self._pages[key]) > -(-self.sequences[key] // self.page_size):
                self._free.append(self._pages[key].pop())
        self.pre_step(dict.fromkeys(self.sequences, 0))

    def _lengthen(self, length: int) -> None:
        """Of a cache without pages, one layer at a time. Its memory moves, so no CUDA graph may be replayed again."""
        assert not self.is_paged and length >= self.max_sequence_length
        padding = (0, 0, 0, 0, 0, length - self.max_sequence_length)
        with torch.inference_mode(False):
            for number in self._caches:
                keys, values, scales = self._caches[number]
                assert scales is None
                self._caches[number] = _Cache(pad(keys, padding), pad(values, padding), None)
        self.max_sequence_length = self.page_size = length

    def _check_room(self, lengths: Mapping[Any, int], pages: int) -> None:
        longest = max(lengths, key=lengths.__getitem__, default=None)
        if len(lengths) > self.max_batch_size:
            lack = f"the step has {len(lengths)} sequences, and max_batch_size is {self.max_batch_size}"
        elif lengths and lengths[longest] > self.max_sequence_length:
            lack = (
                f"sequence {longest!r} would have {lengths[longest]} tokens, and the most is {self.max_sequence_length}"
            )
        elif pages > self.total_num_pages:
            lack = f"the step needs {pages} pages, and total_num_pages is {self.total_num_pages}"
        else:
            return
        raise ValueError(f"InferenceParams: the cache is full: {lack}. It is unchanged; release a sequence to go on")

    def _upload(self, device: torch.device, with_table: bool) -> None:
        _, table = self._maps[device]
        rows, start = [], 0
        for length, count in zip(self.sequences.values(), self._counts, strict=True):
            rows.append((length - count, count, start))
            start += count
        spans = rows + [(0, 0, start)] * (self.max_batch_size - len(rows))
        upload(self._steps[device], [*chain.from_iterable(spans), *(span[2] for span in spans), start])
        if with_table and rows:
            pages = [self._pages[key] for key in self.sequences]
            widest = max(map(len, pages))
            upload(table[: len(rows), :widest], [own + [0] * (widest - len(own)) for own in pages])

    def allocate_memory(self, layer_number: int, device: Device = None) -> None:
        """Makes a layer's cache now, which its first call would do otherwise.

        Args:
            layer_number: The layer's number. If it has a cache already, nothing happens.
            device: Where to make it. The default is as for a layer's parameters.
        """
        if layer_number in self._caches:
            return
        place = resolve_device(device)
        _refuse_capture(place)
        shape = (self.total_num_pages, self.page_size, self.num_heads_kv)
        with torch.inference_mode(False):
            keys, values = (
                torch.zeros(*shape, size + -size % _PADDING, dtype=self.dtype, device=place)
                for size in (self.head_dim_k, self.head_dim_v)
            )
            fp8 = self.dtype.itemsize == 1
            scales = torch.zeros(*shape, 2, dtype=torch.float32, device=place) if fp8 else None
        self._prepare(keys.device)
        self._caches[layer_number] = _Cache(keys, values, scales)

    def _prepare(self, device: torch.device) -> None:
        """Makes the description of steps that a device's layers share."""
        if device in self._maps:
            return
        _refuse_capture(device)
        with torch.inference_mode(False):
            step = self._steps[device] = torch.zeros(4 * self.max_batch_size + 1, dtype=torch.int32, device=device)
            self._maps[device] = (
                step[: 3 * self.max_batch_size].view(-1, 3),
                torch.zeros(self.max_batch_size, self._width, dtype=torch.int32, device=device),
            )
            self._upload(device, with_table=True)

    def _device(self) -> torch.device:
        return next(iter(self._maps), resolve_device(None))

    def _step_of(self, tokens: Tensor, layout: str) -> tuple[Tensor, Tensor]:
        """Each sequence's cached length, and the step's `cu_seqlens_q`, as views that `pre_step` keeps up to date."""
        self._prepare(tokens.device)
        batch = self.max_batch_size if layout == "thd" else batch_and_length(tokens, layout, Lengths())[0]
        sums = self._steps[tokens.device][3 * self.max_batch_size :]
        return self._maps[tokens.device][0][:batch, 0], sums[: batch + 1]

    def get_seqlens_pre_step(self) -> Tensor:
        """Tells each sequence's length before the present step, which is where its new tokens' positions start.

        Returns:
            An int32 tensor [sequences]. Once a layer has its cache, this is a view that `pre_step` keeps up to date.
        """
        if self._maps:
            return self._maps[self._device()][0][: len(self._counts), 0]
        cached = [length - count for length, count in zip(self.sequences.values(), self._counts, strict=True)]
        return torch.tensor(cached, dtype=torch.int32, device=self._device())

    def convert_paged_to_nonpaged(self, layer_number: int) -> tuple[Tensor, Tensor]:
        """Copies a layer's keys and values out of the cache, whether that is paged or not.

        Args:
            layer_number: The number of a layer that has used this cache.

        Returns:
            The keys and the values, each [sequences, max_sequence_length, heads, size] and padded with zeros. An FP8
            cache is decoded to float32.
        """
        _checks.require(layer_number in self._caches, self, "layer_number", "that of a cache in use", layer_number)
        keys, values, scales = self._caches[layer_number]
        spans, table = (part[: len(self._counts)] for part in self._maps[keys.device])
        positions = torch.arange(self.max_sequence_length, device=keys.device)
        at = table[:, positions // self.page_size], positions % self.page_size
        present = (positions < spans[:, :2].sum(1, keepdim=True))[..., None, None]

        def gather(part: Tensor, side: int, size: int) -> Tensor:
            if scales is None:
                return part[at][..., :size].where(present, 0)
            codes = part.view(torch.uint8)[at].view(self.dtype)
            return (codes[..., :size].float() * scales[at][..., side, None]).where(present, 0)

        return gather(keys, 0, self.head_dim_k), gather(values, 1, self.head_dim_v)

    def step(
        self, layer_number: int, new_k: Tensor, new_v: Tensor, qkv_format: str
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, int, str]:
        """Stores the step's keys and values for an attention of your own. Octavo's layers do that themselves.

        Args:
            layer_number: The number of the layer.
            new_k: The keys of the step's new tokens, as heads in the layout `qkv_format`.
            new_v: Their values.
            qkv_format: `"sbhd"`, `"bshd"` or `"thd"`.

        Returns:
            A tuple of six. First come all keys and all values, as from `convert_paged_to_nonpaged`. Then come the
            running sums of the new tokens and of the whole lengths, and `max_sequence_length`. Last is the name of the
            layouts, which is `"bshd"`, `"sbhd_2bshd"` or `"thd_2bshd"`. A backward pass through the keys or the values
            raises.
        """
        request = Request("cached_attention", "q", new_k)
        request.inputs.update(k=new_k, v=new_v)
        self._add_to(request, self, layer_number, qkv_format)
        run(request, DotProductAttention(qkv_format, Scores(window_left=0, window_right=0), op="cached_attention"))
        counts = torch.tensor([[0, *self._counts], [0, *self.sequences.values()]], device=new_k.device)
        of_queries, of_keys = counts.cumsum(1, dtype=torch.int32)
        layouts = "bshd" if qkv_format == "bshd" else f"{qkv_format}_2bshd"
        keys, values = self._without_gradient(self.convert_paged_to_nonpaged(layer_number), new_k, new_v)
        return keys, values, of_queries, of_keys, self.max_sequence_length, layouts

    def _without_gradient(self, results: Sequence[Tensor], *inputs: Tensor) -> Sequence[Tensor]:
        """Results also depend on the inputs of earlier steps, and autograd visits only what leads to those."""
        if not torch.is_grad_enabled():
            return results
        *tied, history = without_gradient([*results, results[0].new_empty(0)], *inputs, *set(self._histories.values()))
        if history.requires_grad:
            self._histories = dict.fromkeys(self.sequences, history)
        return tied

    def _check_angles(self, angles: Tensor) -> None:
        longest = max(self.sequences.values(), default=0)
        _checks.require(len(angles) >= longest, self, "rotary_pos_emb", f"{longest} or longer", len(angles))

    def _number_of(self, attention_number: int) -> int:
        """A layer's number comes before that of its attention, which other layers may share."""
        return self._enclosing_number or attention_number

    def _add_to(self, request: Request, user: object, layer_number: int, layout: str) -> None:
        """What a GPU could only mark with NaN is checked here, where the lengths are known."""
        if torch.compiler.is_compiling():
            raise NotImplementedError("InferenceParams does not work under torch.compile; capture a CUDA graph instead")
        _checks.require(bool(self._counts), self, "pre_step", "called first, with at least one sequence", {})
        first = next(iter(request.inputs.values()))
        tokens = first.shape[: -2 if request.label == "cached_attention" else -1]
        if layout == "thd":
            fits, expected = tokens.numel() >= sum(self._counts), f"at least {sum(self._counts)}"
        else:
            lines, length = (*tokens, 0, 0)[:2][:: -1 if layout == "sbhd" else 1]
            fits = len(self._counts) <= lines <= self.max_batch_size and length >= max(self._counts)
            expected = f"{len(self._counts)} to {self.max_batch_size} sequences of at least {max(self._counts)}"
        _checks.require(fits, self, f"the input's tokens in {layout}", f"{expected}, as pre_step said", list(tokens))
        for name in ("query_angles", "key_angles"):
            if (angles := request.inputs.get(name)) is not None:
                self._check_angles(angles)
        if (mask := request.inputs.get("attention_mask")) is not None and mask.dim() > 0 and layout != "thd":
            longest, keys = max(self.sequences.values()), mask.shape[-1]
            expected = f"as wide as the {longest} positions of the longest sequence, the cached ones included"
            _checks.require(keys == 1 or keys >= longest, self, "attention_mask", expected, tuple(mask.shape))
        self._uses.add(request, user, layer_number)
        request.without_gradient = self._without_gradient
        self.allocate_memory(layer_number, request.device)
        cache = self._caches[layer_number]
        spans, table = self._maps[cache.keys.device]
        named = {**cache._asdict(), "spans": spans, "table": table}
        request.inputs.update({f"cache.{name}": tensor for name, tensor in named.items() if tensor is not None})


def as_layer(cache: object, layer_number: int | None, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with the attentions that it calls using that layer's cache."""
    if not isinstance(cache, InferenceParams):
        return function

    def numbered(*arguments: Any, **keywords: Any) -> Any:
        outer, cache._enclosing_number = cache._enclosing_number, layer_number
        try:
            return function(*arguments, **keywords)
        finally:
            cache._enclosing_number = outer

    return numbered


def upload(tensor: Tensor, values: Any) -> None:
    """Fills a tensor from lists without waiting for its GPU."""
    source = torch.tensor(values, dtype=tensor.dtype, device="cpu")
    tensor.copy_(source.pin_memory() if tensor.is_cuda else source, non_blocking=True)
