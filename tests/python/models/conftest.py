import pytest

import octavo.pytorch as te
from octavo.pytorch._call import run
from octavo.pytorch._models.serving import decoder as serving
from support import simulated_graphs


class Calls(list):
    """The requests of a model's body, in order."""

    def labels(self):
        return [request.label for request in self]

    def tokens(self):
        """How many tokens its attentions took."""
        attending = [request.inputs["x"] for request in self if "cu_seqlens_q" in request.inputs]
        return {x.shape[:-1].numel() for x in attending}


@pytest.fixture
def calls(monkeypatch):
    seen, run_eagerly = Calls(), run.run_eagerly

    def record(request, *rest):
        if request.label not in ("linear_cross_entropy", "logits"):
            seen.append(request)
        return run_eagerly(request, *rest)

    monkeypatch.setattr(run, "run_eagerly", record)
    return seen


@pytest.fixture
def graphed(device, monkeypatch):
    """Makes decoders that replay graphs, simulated ones on the CPU."""

    def capture(run, device):
        with simulated_graphs.Capturer(device, None).capture() as replay:
            return serving._Graph(replay, run())

    def make(*arguments, **options):
        decoder = te.Decoder(*arguments, **options)
        decoder._uses_graphs = True
        return decoder

    if device == "cpu":
        monkeypatch.setattr(serving, "_capture", capture)
    return make
