"""Named streams of random numbers."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from octavo import _checks
from octavo.pytorch._quantization import recompute

_DEFAULT_NAME = "model-parallel-rng"


class _Stream:
    """A state for the CPU's generator and, where there is a GPU, one for that of whichever is current."""

    def __init__(self, cpu: Tensor, cuda: torch.Generator | None) -> None:
        self.cpu = cpu  # out of date while PyTorch's generator runs on it
        self.cuda = cuda

    @staticmethod
    def seeded(seed: int) -> "_Stream":
        cuda = torch.Generator(f"cuda:{torch.cuda.current_device()}") if torch.cuda.is_available() else None
        stream = _Stream(torch.Generator().manual_seed(seed).get_state(), cuda and cuda.manual_seed(seed))
        _streams.add(stream)
        return stream

    def get(self) -> Tensor:
        cpu = torch.get_rng_state() if self in _forks[-1:] else self.cpu
        return torch.cat([cpu, self.cuda.get_state()] if self.cuda else [cpu])

    def set(self, state: Tensor) -> None:
        """In place, since a CUDA graph may draw from this stream. A part that `state` lacks stays as it is."""
        state = state.cpu()
        if len(state) >= len(self.cpu):
            self.cpu, state = state[: len(self.cpu)].clone(), state[len(self.cpu) :]
            if self in _forks[-1:]:
                torch.set_rng_state(self.cpu)
        if self.cuda and len(state) > 0:
            self.cuda.set_state(state.clone())

    @contextlib.contextmanager
    def fork(self) -> Iterator[None]:
        outer = _forks[-1] if _forks else _Stream(self.cpu, None)
        outer.cpu = torch.get_rng_state()
        torch.set_rng_state(self.cpu)
        if self.cuda:
            # These two exchange a reference to the state, which is allowed while a CUDA graph is captured.
            default = torch.cuda.default_generators[torch.cuda.current_device()]
            outer_cuda = default.graphsafe_get_state()
            default.graphsafe_set_state(self.cuda)
        _forks.append(self)
        try:
            yield
        finally:
            _forks.pop()
            self.cpu = torch.get_rng_state()
            torch.set_rng_state(outer.cpu)
            if self.cuda:
                default.graphsafe_set_state(outer_cuda)


# Like the generators that they stand in for, these belong to the process.
_streams: weakref.WeakSet[_Stream] = weakref.WeakSet()
_forks: list[_Stream] = []


def tracked_generators() -> list[torch.Generator]:
    """The GPU generators of every tracker, which a CUDA graph must know of before it is captured."""
    return [stream.cuda for stream in _streams if stream.cuda]


@contextlib.contextmanager
def rewound(device: torch.device) -> Iterator[None]:
    """Puts PyTorch's generators and every tracker back afterwards."""
    states = {stream: stream.get() for stream in _streams}
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for stream, state in states.items():
            stream.set(state)


class CudaRNGStatesTracker:
    """Named streams of random numbers, each of which can stand in for PyTorch's own on the CPU and the current GPU.

    Tensor parallelism uses one to give each rank other random numbers than the rest. A layer with a
    `get_rng_state_tracker` draws its initial weights and its attention dropout from the stream `model-parallel-rng`.

    Example:
        ```python
        tracker = te.CudaRNGStatesTracker()
        tracker.add("model-parallel-rng", seed=1234)
        before = torch.get_rng_state()
        layer = te.Linear(32, 16, get_rng_state_tracker=lambda: tracker, device="cpu")
        assert torch.equal(torch.get_rng_state(), before)
        ```
    """

    def __init__(self) -> None:
        self._streams: dict[str, _Stream] = {}
        self._seeds: set[int] = set()

    def reset(self) -> None:
        """Forgets every stream."""
        self._streams = {}
        self._seeds = set()

    def add(self, name: str, seed: int) -> None:
        """Starts a new stream.

        Args:
            name: Its name, which no other stream of this tracker may have.
            seed: Its seed, which must differ from those of the other streams too.
        """
        _checks.require(name not in self._streams, self, "name", "new", name)
        _checks.require(seed not in self._seeds, self, "seed", "unlike those of the other streams", seed)
        self._streams[name] = _Stream.seeded(seed)
        self._seeds.add(seed)

    def fork(self, name: str = _DEFAULT_NAME) -> contextlib.AbstractContextManager[None]:
        """Gives a context in which random numbers come from one stream. PyTorch's own generators do not advance.

        Args:
            name: The name of a stream that has been added.
        """
        _checks.require(name in self._streams, self, "name", f"one of those added, {list(self._streams)}", name)
        if not torch.compiler.is_compiling():
            recompute.rewind_when_recomputing(self)
        return self._streams[name].fork()

    def get_states(self) -> dict[str, Tensor]:
        """Copies the streams' states, as for a checkpoint.

        Returns:
            A uint8 tensor for each name: the state for the CPU, followed by that for the GPU if there is one.
        """
        return {name: stream.get() for name, stream in self._streams.items()}

    def set_states(self, states: Mapping[str, Any]) -> None:
        """Replaces all streams. If a state is damaged, it raises and changes nothing.

        Args:
            states: What `get_states` gave. A GPU's state alone, as Transformer Engine keeps it, will do too, also as a
                `torch.Generator`, which is copied.
        """
        states = {name: x.get_state() if isinstance(x, torch.Generator) else x for name, x in states.items()}
        for name, state in states.items():
            valid = isinstance(state, Tensor) and state.dtype == torch.uint8 and state.dim() == 1
            _checks.require(valid, self, f"the state of {name!r}", "a vector of bytes", state)
        # Tried on new streams first, so that a damaged state changes nothing.
        streams = {name: _Stream.seeded(seed) for seed, name in enumerate(states)}
        for name, stream in streams.items():
            stream.set(states[name])
            torch.Generator().set_state(stream.cpu)
        for name in streams.keys() & self._streams.keys():
            streams[name] = self._streams[name]
            streams[name].set(states[name])
        self._streams = streams
