"""NeuMF on ml-1m beside RecBole: training, ranking the whole catalogue, and training on a busy machine."""

import subprocess
import sys
import timeit
from pathlib import Path

from comparison import Row, fastest, metric, operations_a_sample, operations_in, trained
from machine import PRECISIONS

import distrec
from distrec.config import load_config
from distrec.data.dataset import PartitionedDataset
from distrec.data.schema import Part
from distrec.distributed import SingleProcess
from distrec.evaluation.evaluator import Evaluator
from distrec.training.saved_model import open_model

EPOCHS = 3
MODEL = {"name": "neumf", "gmf_dim": 64, "mlp_dim": 128, "layers": [128, 64]}


def recbole(setting):
    header, ratings = (
        "user_id:token\titem_id:token\trating:float\ttimestamp:float\n",
        setting.data / "ml-1m/ratings.dat",
    )
    Path("ratings").mkdir()
    Path("ratings/ratings.inter").write_text(header + ratings.read_text().replace("::", "\t"))
    variables = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    return setting.peer("recbole", "recbole_neumf.py", Path.cwd(), EPOCHS, variables=variables)


def rows(setting):
    config = setting.ml_1m("ranking", MODEL, method="last") | {"train": {"epochs": EPOCHS, "batch_size": 410}}
    peer, operations = recbole(setting), operations_a_sample(config)
    evaluator = Evaluator(
        load_config(config), PartitionedDataset(distrec.prepare(config, quiet=True)), SingleProcess()
    )
    runs = {precision: trained(config, f"train.precision={precision}") for precision in PRECISIONS}
    for (precision, (run, rate)), aim in zip(runs.items(), (5, 2), strict=False):
        quality = metric("NDCG@10", peer["ndcg"], run.metrics["test"]["ndcg@10"])
        speeds = "RecBole, fp32", fastest(peer["epochs"]), precision, rate
        yield Row("NeuMF training", "samples/s", *speeds, aim, quality, operations * rate)

    def rank(run):
        return evaluator.evaluate(open_model(run.path / "model"), Part.TEST)

    default, quiet_rate = runs[PRECISIONS[0]]
    operations = operations_in(lambda: rank(default)) if len(PRECISIONS) > 1 else 0
    for (precision, (run, _)), aim in zip(runs.items(), (15, None), strict=False):
        seconds = min(timeit.repeat(lambda run=run: rank(run), number=1, repeat=3))
        quality = metric("HR@10", peer["hr"], run.metrics["test"]["hr@10"])
        speeds = "RecBole, fp32", min(peer["ranking"]), precision, seconds
        yield Row(
            "NeuMF, ranking every item for every user", "s", *speeds, aim, quality, operations / seconds
        )

    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            _, rate = trained(config)
        finally:
            busy.kill()
    yield Row(
        "NeuMF training beside a busy process",
        "samples/s",
        "Without it",
        quiet_rate,
        PRECISIONS[0],
        rate,
        0.4,
    )
