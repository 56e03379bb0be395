import pytest
import torch
from support import make_job, trainer_for

from distrec.distributed import SingleProcess
from distrec.kernels.tensors import map_tensors
from distrec.models import fused

CASES = {
    "squared_error": ["task=rating"],
    "ordinal": ["task=rating", "model.output=ordinal"],
    "click": ["task=click", "data.interactions.label=liked"],
    "pointwise": ["task=ranking"],
    "hinge": ["task=ranking", "train.loss=hinge"],
    "softmax": ["task=ranking", "train.loss=softmax"],
}


@pytest.mark.parametrize("uses_fused_kernels", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_integer_sample_weight_equals_repeating_the_target(config, monkeypatch, case, uses_fused_kernels):
    monkeypatch.setattr(fused, "_MOST_THREADS", 10**6 if uses_fused_kernels else 0)
    job = make_job(config, *CASES[case], "train={precision: fp64, batch_size: 12}", "model.dim=3")
    trainer, model = trainer_for(job, SingleProcess())
    batch = next(trainer.iterate_epoch(1))
    targets = batch.inputs.dense.truncate(batch.shape).targets
    target_count, item_count = targets.labels.shape
    shared_count = trainer.sampler.shared_item_count
    torch.manual_seed(0)
    row_counts = {"user": target_count, "item": batch.shape.item_count}
    embeddings = {
        table.name: torch.randn(
            row_counts[table.field.name], table.dim, dtype=torch.float64, requires_grad=True
        )
        for table in model.tables
    }

    def compute_loss(indices, weights):
        item_indices = shared_count + (indices[:, None] * item_count + torch.arange(item_count)).flatten()
        item_indices = torch.cat([torch.arange(shared_count), item_indices])
        rows = {
            name: values[indices if name.startswith("user") else item_indices]
            for name, values in embeddings.items()
        }
        selected_targets = map_tensors(lambda tensor: tensor[indices], targets)._replace(weights=weights)
        loss = trainer.loss(model.query(rows), model.item(rows), selected_targets)
        return loss, torch.autograd.grad(loss, [*embeddings.values(), *model.parameters()])

    indices = torch.arange(target_count)
    weights = indices % 4
    torch.testing.assert_close(
        compute_loss(indices, weights.double()), compute_loss(indices.repeat_interleave(weights), None)
    )
