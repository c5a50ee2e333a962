"""Real processes on loopback, each one rank of a `torch.distributed` world.

    def total(device):                 # at module level, so that the ranks can import it
        x = torch.ones(2, device=device)
        torch.distributed.all_reduce(x)
        return x

    def test_total(device):
        assert [x.tolist() for x in ranks.run(3, total, device)] == [[3, 3]] * 3

A world starts at its first use and serves all later tests. On a GPU its ranks share the card, which gloo allows.
"""

import atexit
import datetime
import gc
import io
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback

import torch
import torch.distributed as dist

# Ranks are forked from one process that has imported these, which takes seconds, and has never touched CUDA.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "torch.distributed.tensor", "pytest"]
)
_worlds = {}


class RankError(AssertionError):
    """A rank raised, died or did not answer."""


def _send(pipe, value):
    """By value: multiprocessing itself would share a tensor's memory."""
    data = io.BytesIO()
    torch.save(value, data)
    pipe.send_bytes(data.getvalue())


def _receive(pipe):
    return torch.load(io.BytesIO(pipe.recv_bytes()), "cpu", weights_only=False)


def _serve(pipe, rank, size, backend, store):
    gc.freeze()  # a collection would walk, and so copy, all that the ranks share
    from octavo.pytorch._bridge import native
    from support import allocations

    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    native.allocate = allocations.poisoning()
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
    while True:
        try:
            function, arguments, options = _receive(pipe)
            torch.manual_seed(0)
            _send(pipe, (True, function(*arguments, **options)))
        except (EOFError, BrokenPipeError):
            os._exit(0)
        except BaseException:
            _send(pipe, (False, traceback.format_exc()))


class _World:
    def __init__(self, size, backend):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (theirs, rank, size, backend, f"{self.folder.name}/store")
            self.processes.append(_context.Process(target=_serve, args=arguments))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def run(self, job, timeout):
        for pipe in self.pipes:
            _send(pipe, job)
        results, waiting, deadline = {}, list(self.pipes), time.monotonic() + timeout
        while waiting:
            ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                raise RankError(f"ranks {[self.pipes.index(pipe) for pipe in waiting]} hung for {timeout} s")
            for pipe in ready:
                rank = self.pipes.index(pipe)
                try:
                    succeeded, results[rank] = _receive(pipe)
                except (EOFError, ConnectionResetError):
                    raise RankError(f"rank {rank} died") from None
                if not succeeded:
                    raise RankError(f"rank {rank} raised:\n{results[rank]}")
                waiting.remove(pipe)
        return [results[rank] for rank in range(len(self.pipes))]

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        self.folder.cleanup()


def run(size, function, *arguments, backend="gloo", timeout=120, **options):
    """What `function(*arguments, **options)` returns on each of `size` ranks. Tensors travel to the CPU, both ways.

    The default process group is the world, and every rank starts from seed 0. After a `RankError` it is replaced.
    """
    if (size, backend) not in _worlds:
        _worlds[size, backend] = _World(size, backend)
    try:
        return _worlds[size, backend].run((function, arguments, options), timeout)
    except BaseException:
        _worlds.pop((size, backend)).close()
        raise


@atexit.register
def close():
    """Ends every world."""
    while _worlds:
        _worlds.popitem()[1].close()
