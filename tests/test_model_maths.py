"""Each model against its formula, written out on the concatenated fields."""

import itertools

import pytest
import torch
from support import make_job, prepared_lanes, trainer_for

import distrec
from distrec.data.dataset import PartitionedDataset
from distrec.distributed import SingleProcess
from distrec.models import field_pairs, fused, linear, own_terms
from distrec.models.registry import build_model, model_config
from distrec.training.logistic import logistic_loss
from distrec.training.trainer import Trainer


class Case:
    """One query and one item, with random rows and weights."""

    def __init__(self, config, name, **options):
        torch.manual_seed(0)
        self.model = build_model(
            model_config({"name": name, **options}), prepared_lanes(config).schema
        ).double()
        for parameter in self.model.parameters():
            parameter.data.normal_(std=0.3)
        self.rows = {table.name: torch.randn(1, table.dim).double() for table in self.model.tables}
        self.rows |= {field.name: torch.tensor([[0.7, 0]]) for field in self.model.plain}

    def score(self):
        items = {key: values[None] for key, values in self.model.item(self.rows).items()}
        return self.model.score(self.model.query(self.rows), items).item()

    def of_role(self, role):
        tables = sorted(self.model.tables, key=lambda table: table.field.side == "item")
        return [self.rows[table.name][0] for table in tables if table.role == role]


def whole(split):
    return torch.cat([split.query.weight, split.item.weight], dim=1)


def tower(layers, x0):
    hidden = torch.relu(whole(layers.first) @ x0 + layers.first.query.bias)
    for layer in layers.rest:
        hidden = torch.relu(layer.weight @ hidden + layer.bias)
    return hidden


def cross(branch, x0):
    x = x0
    for weight, bias in zip(whole(branch.weights), branch.biases, strict=True):
        x = x0 * (x @ weight) + bias + x
    return x


def pairwise(vectors):
    return sum(a * b for a, b in itertools.combinations(vectors, 2))


def test_fusion(config):
    case = Case(config, "fusion", dim=3, cross_layers=3)
    model, branches, x0 = case.model, case.model.branches, torch.cat(case.of_role("vector"))
    fm = torch.cat([sum(case.of_role("linear")), pairwise(case.of_role("vector"))])
    wide = torch.relu(whole(branches.wide.neuron) @ x0 + branches.wide.neuron.query.bias)
    joined = torch.cat([fm, wide, tower(branches.deep.tower, x0), cross(branches.cross, x0)])
    weight = torch.cat([model.join.weight, whole(branches.cross.projection)], dim=1)
    expected = model.bias + fm.sum() + model.out.weight @ torch.relu(weight @ joined + model.join.bias)
    assert case.score() == pytest.approx(expected.item())


@pytest.mark.parametrize(
    ("name", "terms"),
    [
        ("fm", ["linear", "pairwise"]),
        ("dnn", ["deep"]),
        ("wide_deep", ["linear", "deep"]),
        ("deepfm", ["linear", "pairwise", "deep"]),
        ("dcn", ["cross", "deep"]),
    ],
)
def test_the_baselines_are_sums_of_their_terms(config, name, terms):
    case = Case(config, name, dim=3)
    model, branches, x0 = case.model, case.model.branches, torch.cat(case.of_role("vector"))
    formulas = {
        "linear": lambda: sum(case.of_role("linear")),
        "pairwise": lambda: pairwise(case.of_role("vector")).sum(),
        "deep": lambda: branches.deep.out.weight @ tower(branches.deep.tower, x0),
        "cross": lambda: whole(branches.cross.projection) @ cross(branches.cross, x0),
    }
    assert case.score() == pytest.approx((model.bias + sum(formulas[term]() for term in terms)).item())


def test_mf(config):
    case = Case(config, "mf")
    expected = torch.dot(*case.of_role("vector")) + sum(case.of_role("bias")) + case.model.bias
    assert case.score() == pytest.approx(expected.item())


def test_neumf_is_one_layer_over_gmf_and_mlp(config):
    case = Case(config, "neumf")
    gmf, mlp = case.model.gmf, case.model.mlp
    last = torch.cat([torch.mul(*case.of_role("gmf")), tower(mlp.tower, torch.cat(case.of_role("mlp")))])
    expected = torch.cat([gmf.weight, mlp.out.weight[0]]) @ last + gmf.bias + mlp.out.bias
    assert case.score() == pytest.approx(expected.item())


def test_pretrained_neumf_starts_as_the_mean_of_its_parents(config, tmp_path, monkeypatch):
    def scores(name, *overrides):
        options = (
            f"output={tmp_path / name}",
            f"model.name={name}",
            "train.averaging=0",
            "train.precision=fp32",
        )
        run = distrec.train(config, "task=ranking", "train.patience=0", *options, *overrides, quiet=True)
        return run.predict(config["data"]["interactions"]["path"])["prediction"].to_numpy()

    mean = (scores("gmf") + scores("mlp")) / 2
    step = Trainer.step
    monkeypatch.setattr(
        Trainer,
        "step",
        lambda trainer, batch: torch.zeros(()) if len(trainer.tables.shards) == 4 else step(trainer, batch),
    )
    assert scores("neumf", "model.pretrain=true") == pytest.approx(mean, abs=1e-5)


def test_popular(own_rows):
    text, asked = "user,item,rating\n1,a,5\n2,a,5\n1,b,2\n", {"user": [9] * 3, "item": ["a", "b", "new"]}
    counts = distrec.train(own_rows(text), quiet=True).predict(asked)
    assert counts["prediction"].to_pylist() == [2, 1, 0]
    means = distrec.train(own_rows(text, "rating"), "model.damping=1", quiet=True).predict(asked)
    assert means["prediction"].to_pylist() == pytest.approx([14 / 3, 3, 4])


@pytest.mark.parametrize("interaction", ["dot", "dcn"])
def test_dlrm(config, interaction):
    case = Case(config, "dlrm", interaction=interaction, dim=3, layers=[5, 4], rank=2)
    model, layer = case.model, case.model.interaction.layer
    dense = model.query_side.bottom(torch.tensor([0.7]).double())
    user, group, item, genres = case.of_role("vector")
    if interaction == "dot":
        across = itertools.product([dense, user, group], [item, genres])
        query_pairs, item_pairs = [user @ dense, group @ dense, group @ user], [genres @ item]
        joined = torch.cat([dense, torch.stack([*query_pairs, *item_pairs, *(a @ b for a, b in across)])])
    else:
        joined = x0 = torch.cat([dense, user, group, item, genres])
        for down, up in model.interaction.crosses:
            joined = x0 * (up.weight @ down.weight @ joined + up.bias) + joined
    expected = model.out(torch.relu(model.top[0](torch.relu(layer.weight @ joined + layer.bias))))
    assert case.score() == pytest.approx(expected.item())


@pytest.mark.parametrize("way", [own_terms.by_triangle, own_terms.by_square])
@pytest.mark.parametrize(("count", "dense_width"), [(1, 0), (1, 3), (4, 0), (8, 3), (9, 3)])
def test_dlrms_own_terms_and_their_gradients(way, count, dense_width):
    torch.manual_seed(0)
    shapes = (count, 2, 3), (5, dense_width + count * (count - 1) // 2), (5,)
    given = vectors, weights, bias = [
        torch.randn(shape, dtype=torch.float64).requires_grad_() for shape in shapes
    ]
    dots = [(vectors[i] * vectors[j]).sum(1, keepdim=True) for i in range(count) for j in range(i)]
    expected = torch.cat([vectors[0, :, :dense_width], *dots], dim=1) @ weights.T + bias
    torch.testing.assert_close(
        way(vectors.unbind(), 3, dense_width, weights, bias), (vectors.transpose(0, 1), expected)
    )
    assert torch.autograd.gradcheck(lambda first, *rest: way(first.unbind(), 3, dense_width, *rest), given)


@pytest.mark.parametrize("onednn", {False, linear._HAS_ONEDNN})
def test_the_fast_linear_layer_is_torchs(monkeypatch, onednn):
    monkeypatch.setattr(linear, "_ONEDNN_PAYS", onednn)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(linear, "IS_AMD", True)
    monkeypatch.setattr(linear, "_FEWEST_PRODUCTS", 1)
    torch.manual_seed(0)
    inputs, weight, bias = given = [
        torch.randn(*shape, requires_grad=True) for shape in [(5, 3, 7), (4, 9), (4,)]
    ]
    outputs = [layer(inputs, weight[:, 1:8], bias) for layer in (linear.linear, torch.nn.functional.linear)]
    torch.testing.assert_close(*([out, *torch.autograd.grad(out.square().sum(), given)] for out in outputs))


@pytest.mark.parametrize("without", ["fm", "wide", "cross", "deep"])
def test_fusion_without_a_branch(config, without):
    case = Case(config, "fusion", dim=3, without=without)
    model, branches, x0 = case.model, case.model.branches, torch.cat(case.of_role("vector"))
    formulas = {
        "fm": lambda: torch.cat([sum(case.of_role("linear")), pairwise(case.of_role("vector"))]),
        "wide": lambda: torch.relu(whole(branches.wide.neuron) @ x0 + branches.wide.neuron.query.bias),
        "deep": lambda: tower(branches.deep.tower, x0),
    }
    parts = {name: formula() for name, formula in formulas.items() if name != without}
    hidden = model.join(torch.cat([*parts.values()]))
    if without != "cross":
        hidden = hidden + whole(branches.cross.projection) @ cross(branches.cross, x0)
    expected = model.bias + sum(parts.get("fm", [])) + model.out.weight @ hidden.relu()
    assert case.score() == pytest.approx(expected.item())


def test_svdpp(config):
    case = Case(config, "svdpp")
    user, history, item = case.of_role("vector")
    expected = (user + history) @ item + sum(case.of_role("bias")) + case.model.bias
    assert case.score() == pytest.approx(expected.item())


def test_lrml(config):
    case = Case(config, "lrml", dim=3)
    user, item = case.of_role("vector")
    attention = torch.stack([key @ (user * item) for key in case.model.keys.T]).softmax(dim=0)
    relation = sum(share * memory for share, memory in zip(attention, case.model.memories, strict=True))
    assert case.score() == pytest.approx(-((user + relation - item).norm().item() ** 2))


def test_genre_mf(config):
    case, scale = Case(config, "genre_mf"), prepared_lanes(config).schema.label
    (beta, alpha), (first, second, out) = case.of_role("genres"), case.model.network[::2]
    share = out(second(first(torch.cat([alpha * beta, alpha, beta])).relu()).relu()).sigmoid()
    assert scale.mean + scale.std * case.score() == pytest.approx(1 + 4 * share.item())


def test_genre_mf_starts_from_the_genres_and_each_users_mean_in_them(own_rows, tmp_path):
    config = own_rows("user,item,rating\n1,a,5\n1,b,4\n2,b,1\n2,c,2\n", task="rating")
    (tmp_path / "items.csv").write_text("item,genres\na,x|y\nb,y\nc,\n")
    items = f"data.items={{path: {tmp_path / 'items.csv'}, id: item, multi: {{genres: '|'}}}}"
    job = make_job(config, items, "model.name=genre_mf")
    users, items = (
        state["weights"][1:] for state in trainer_for(job, SingleProcess())[0].tables.shards.values()
    )
    assert items.tolist() == [[0, 1, 1], [0, 0, 1], [1, 0, 0]]  # none, x, y
    scale = PartitionedDataset(job.prepared).schema.label
    torch.testing.assert_close(scale.mean + scale.std * users, torch.tensor([[3, 5, 4.5], [2, 3, 1]]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shared", [False, True])
def test_the_fused_passes_are_torchs(monkeypatch, dtype, shared):
    torch.manual_seed(0)
    shapes = (4, 37), (1 if shared else 4, 3, 37), (1, 37)
    queries, items, weights = given = [
        torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes
    ]

    def results(most_threads):
        monkeypatch.setattr(fused, "_MOST_THREADS", most_threads)
        outputs = [fused.relu_of_sum(queries, items), fused.weighed_relu_of_sum(queries, items, weights)]
        outputs += [fused.add_scaled_sum(outputs[0], outputs[1][..., None] / 8, queries, items)]
        for summed in (False, True):
            outputs += field_pairs.field_pairs(items.flatten(start_dim=1) / 2, 37, summed)
        outputs += [] if shared else [fused.own_dot(queries, items)]
        slopes = [torch.linspace(-1, 1, out.numel(), dtype=dtype).view(out.shape) for out in outputs]
        return outputs, torch.autograd.grad(outputs, given, slopes)

    tolerance = {"atol": 0.15, "rtol": 0.05} if dtype == torch.bfloat16 else {}
    torch.testing.assert_close(results(10**6), results(0), **tolerance)
    assert fused.relu_of_sum(queries * torch.nan, items).isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_logistic_loss_is_torchs(dtype):
    scores = torch.tensor([[-900, -3, 0], [0.5, 40, 900]] * 2, dtype=dtype, requires_grad=True)
    labels = torch.tensor([[0] * 3] * 2 + [[1] * 3] * 2, dtype=torch.promote_types(dtype, torch.float32))
    expected = torch.nn.BCEWithLogitsLoss(reduction="sum")(scores.to(labels.dtype) - 1.5, labels)
    results = [
        (loss, torch.autograd.grad(loss / 7, scores))
        for loss in (logistic_loss(scores, -1.5, labels, None), expected)
    ]
    torch.testing.assert_close(*results)
    assert logistic_loss(scores * torch.nan, 0.0, labels, None).isnan()
