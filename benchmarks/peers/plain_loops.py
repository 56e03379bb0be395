"""The models of gpu.py in plain torch, with the rows on the device, bf16, `torch.compile` and a CUDA graph.

Each function returns a generator that runs one step per item, and the mean sample count of a step. Negatives
are uniform and unchecked, and there is no ID dropout, L2 penalty or weight averaging.
"""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import torch
from torch import nn
from torch.nn import functional

from distrec.data.schema import Part


def make_mlp(*widths):
    return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))


def load_columns(dataset, names, device):
    rows = pa.concat_batches(dataset.rows(Part.TRAIN))
    return torch.tensor(np.column_stack([rows[name] for name in names]), device=device)


def compile_loss(compute_loss, device):
    compute_loss = torch.autocast(device.type, torch.bfloat16, cache_enabled=False)(compute_loss)
    return torch.compile(compute_loss, dynamic=False) if device.type == "cuda" else compute_loss


def make_adam(parameters, device):
    return torch.optim.Adam(parameters, fused=True, capturable=device.type == "cuda")


def iterate_steps(run_step, optimizer, row_count, batch_size, device):
    """`run_step` takes row indices, runs the backward pass, and returns the loss."""
    indices = torch.arange(batch_size, device=device)

    def train():
        optimizer.zero_grad()
        loss = run_step(indices)
        optimizer.step()
        return loss.detach()

    graph = None
    if device.type == "cuda":
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(3):
                train()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            loss = train()
    while True:
        for batch in torch.randperm(row_count, device=device).split(batch_size)[: row_count // batch_size]:
            indices.copy_(batch)
            if graph:
                graph.replay()
            yield loss if graph else train()


def run_backward(loss):
    loss.backward()
    return loss


def train_neumf(dataset, batch_size, device):
    pairs = load_columns(dataset, ["user", "item"], device).long()
    users, items = (nn.Embedding(dataset.schema.fields[side].rows, 64 + 128) for side in ("user", "item"))
    tower, output = make_mlp(256, 128, 64), nn.Linear(128, 1)
    model = nn.ModuleList([users, items, tower, output]).to(device)
    labels = torch.tensor([1.0, 0, 0, 0, 0], device=device).repeat(batch_size, 1)

    def compute_loss(indices):
        user_ids, positives = pairs[indices].T
        negatives = torch.randint(1, items.num_embeddings, (batch_size, 4), device=device)
        item = items(torch.cat([positives[:, None], negatives], dim=1))
        user = users(user_ids)[:, None].expand_as(item)
        hidden = tower(torch.cat([user[..., 64:], item[..., 64:]], dim=-1))
        logits = output(torch.cat([user[..., :64] * item[..., :64], hidden], dim=-1))
        return functional.binary_cross_entropy_with_logits(logits[..., 0], labels)

    compute_loss = compile_loss(compute_loss, device)
    optimizer = make_adam(model.parameters(), device)
    steps = iterate_steps(
        lambda indices: run_backward(compute_loss(indices)), optimizer, len(pairs), batch_size, device
    )
    return steps, 5 * batch_size


def train_dlrm(dataset, batch_size, device):
    """One table holds all fields. SGD by `index_add_` is plain torch's fastest sparse update."""
    categories = [field for field in dataset.schema.context if not field.scale]
    numeric_names = [field.name for field in dataset.schema.context if field.scale]
    numbers = load_columns(dataset, numeric_names, device).float().log1p()
    *starts, row_count = np.cumsum([0, *(field.rows for field in categories)])
    ids = load_columns(dataset, [field.name for field in categories], device) + torch.tensor(
        starts, device=device
    )
    labels = load_columns(dataset, ["label"], device).float()
    table = 0.05 * torch.randn(row_count, 64, device=device)
    pairs = torch.tril_indices(len(categories) + 1, len(categories) + 1, -1, device=device)
    bottom = make_mlp(numbers.shape[1], 512, 256, 64)
    top = make_mlp(64 + pairs.shape[1], 512, 256).append(nn.Linear(256, 1))
    model = nn.ModuleList([bottom, top]).to(device)

    def compute_loss(indices, embeddings):
        dense = bottom(numbers[indices])
        vectors = torch.cat([dense[:, None], embeddings], dim=1)
        logits = top(torch.cat([dense, (vectors @ vectors.mT)[:, pairs[0], pairs[1]]], dim=1))
        return functional.binary_cross_entropy_with_logits(logits, labels[indices])

    def look_up(rows):
        return table[rows].bfloat16()

    def update(rows, gradients):
        table.index_add_(0, rows.view(-1), gradients.flatten(end_dim=1).float(), alpha=-0.05)

    compute_loss, look_up, update = (
        compile_loss(function, device) for function in (compute_loss, look_up, update)
    )

    def run_step(indices):
        rows = ids[indices]
        embeddings = look_up(rows).requires_grad_()
        loss = run_backward(compute_loss(indices, embeddings))
        update(rows, embeddings.grad)
        return loss

    return iterate_steps(
        run_step, make_adam(model.parameters(), device), len(ids), batch_size, device
    ), batch_size


class AttentionBlock(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.projections = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim))
        self.output = nn.Linear(dim, dim)
        layers = nn.Linear(dim, dim), nn.ReLU(), nn.Dropout(0.2), nn.Linear(dim, dim), nn.Dropout(0.2)
        self.feed_forward = nn.Sequential(nn.LayerNorm(dim), *layers)

    def forward(self, x):
        queries, keys, values = self.projections(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, dropout_p=0.2, is_causal=True
        )
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


def train_sasrec(dataset, batch_size, device, length=200, dim=64):
    """It has distrec's windows, each padded to `length`, and a full softmax. Padding is not counted."""
    users, items = load_columns(dataset, ["user", "item"], "cpu").long().T
    windows = [
        history[max(0, end - length - 1) : end]
        for history in items.split(users.unique_consecutive(return_counts=True)[1].tolist())
        for end in range(len(history), 1, -length)
    ]
    windows = torch.stack([functional.pad(window, (0, length + 1 - len(window))) for window in windows]).to(
        device
    )
    item_count = dataset.schema.fields["item"].rows
    table, positions = nn.Embedding(item_count + -item_count % 8, dim), nn.Embedding(length, dim)
    encoder = nn.Sequential(nn.Dropout(0.2), AttentionBlock(dim), AttentionBlock(dim), nn.LayerNorm(dim))
    model = nn.ModuleList([table, positions, encoder]).to(device)
    nn.init.normal_(table.weight, std=0.02)

    def compute_loss(indices):
        batch = windows[indices]
        logits = encoder(table(batch[:, :-1]) * dim**0.5 + positions.weight) @ table.weight.T
        return functional.cross_entropy(logits.flatten(end_dim=1), batch[:, 1:].flatten(), ignore_index=0)

    compute_loss = compile_loss(compute_loss, device)
    optimizer = make_adam(model.parameters(), device)
    steps = iterate_steps(
        lambda indices: run_backward(compute_loss(indices)), optimizer, len(windows), batch_size, device
    )
    return steps, batch_size * (windows[:, 1:] > 0).sum().item() / len(windows)


PLAIN_LOOPS = {"neumf": train_neumf, "dlrm": train_dlrm, "sasrec": train_sasrec}
