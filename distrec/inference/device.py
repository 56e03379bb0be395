"""Which device scores a finished run."""

from collections.abc import Mapping, Sequence

from distrec.config import ClusterConfig, validate
from distrec.config.loading import given_values
from distrec.errors import InputError
from distrec.storage import Place
from distrec.training.saved_model import ModelCard

_CPU_ONLY_MODELS = ("user_knn", "item_knn")  # they score with SciPy and Numba


def is_gpu_requested(overrides: Sequence[str]) -> bool:
    """Return whether `overrides` set cluster.gpus=1. The value that the run was trained with is ignored."""
    cluster_overrides = [override for override in overrides if override.startswith("cluster")]
    cluster = given_values({}, cluster_overrides).get("cluster")
    if not isinstance(cluster, Mapping) or "gpus" not in cluster:
        return False
    return bool(validate(ClusterConfig, {"gpus": cluster["gpus"]}, under=("cluster",)).gpus)


def validate_gpu_support(model_directory: Place) -> None:
    """Raise InputError if the saved model cannot score on a GPU."""
    model_name = ModelCard.load(model_directory).model["name"]
    if model_name in _CPU_ONLY_MODELS:
        raise InputError(f"cluster.gpus: {model_name} scores only on CPUs. Remove cluster.gpus=1.")
