"""A replayed step against one that runs through Python."""

import itertools

import pytest
import torch
from support import make_job, split_for, trainer_for

from distrec.distributed import SingleProcess
from distrec.kernels.cpu.replay import Replay
from distrec.models import linear
from distrec.models.model import SteppedConfig
from distrec.models.registry import MODELS, model_class
from distrec.training import dense_pass

STEPPED = [
    [f"model.name={name}", f"task={model_class(name).Config.TASKS[0]}", split_for(name)]
    for name in MODELS
    if issubclass(model_class(name).Config, SteppedConfig) and not model_class(name).Config.IS_SEQUENTIAL
]
VARIANTS = [
    ["model={name: fusion, dropout: 0.3, members: 2, output: ordinal}"],
    ["model={name: neumf, dropout: 0.3}", "task=ranking"],
    ["model.name=deepfm", "task=ranking", "train.loss=softmax", "train.softmax_items=20"],
    ["model={name: dlrm, interaction: dcn}", "task=click", "data.interactions.label=liked"],
]


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("options", STEPPED + VARIANTS, ids=lambda options: options[0])
def test_a_replayed_step_gives_the_same_bits(config, monkeypatch, options, precision):
    monkeypatch.setattr(linear, "IS_AMD", True)
    monkeypatch.setattr(linear, "_FEWEST_PRODUCTS", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    job = make_job(config, *options, f"train.precision={precision}", "train.batch_size=50")

    def trained(recordings):
        monkeypatch.setattr(dense_pass, "_MAX_RECORDINGS", recordings)
        trainer, _ = trainer_for(job, SingleProcess())
        losses = [trainer.step(batch) for batch in itertools.islice(trainer.iterate_epoch(1), 8)]
        assert bool(trainer.train_step._passes._replayed_passes) == bool(recordings)
        return losses, trainer.dense.state, trainer.tables.shards

    torch.testing.assert_close(trained(16), trained(0), rtol=0, atol=0)


def test_python_runs_twice_and_the_inputs_are_read_each_time():
    given, calls = torch.zeros(2, 3), []
    replay = Replay(lambda: calls.append(1) or (given.T + 1).t_().sum(dim=1).cumsum(dim=0))
    assert [(given.fill_(value), replay().tolist())[1] for value in range(4)] == [
        [3 * (value + 1), 6 * (value + 1)] for value in range(4)
    ]
    assert len(calls) == 2


@pytest.mark.parametrize("function", [torch.Tensor.item, torch.nonzero, lambda values: values[values > 0]])
def test_what_depends_on_values_is_refused(function):
    replay = Replay(lambda: function(torch.ones(1)))
    replay()
    with pytest.raises(RuntimeError, match="reads values back"):
        replay()
