"""The whole config of a run."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ByteSize,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from distrec.config.data import DataConfig
from distrec.config.kubernetes import KubernetesConfig
from distrec.config.section import Location, Section, Seed
from distrec.config.sweeps import CompareConfig, TuneConfig

Task = Literal["rating", "ranking", "click"]

LARGE_BATCH_SIZE = 8192
MAX_AUTO_BATCH_SIZE = 65_536


class TrainConfig(Section):
    """The optimisation. Each model replaces some of these defaults with its own."""

    epochs: NonNegativeInt = Field(50, description="The most passes over the training rows.")
    warm_start: Location | None = Field(
        None, description="A finished run to go on from, with its weights, ids and histories."
    )
    replay: NonNegativeFloat = Field(
        1, description="In a warm start, the most old rows of the same users to train on, for each new row."
    )
    patience: NonNegativeInt = Field(
        3,
        description="Stop after this many epochs with no gain on validation; 0 never stops early. "
        "The best epoch is kept either way.",
    )
    refit: bool = Field(
        False, description="Then train again for the best number of epochs, on the validation rows too."
    )
    batch_size: PositiveInt | Literal["auto"] = Field(
        1024,
        description="Rows in a step, over all workers; in ranking, positives; or sequences. `auto` is "
        "a 200th of them all, from 1,024 to 8,192; or a 1,000th, up to 65,536, if that is more. In the "
        "latter case `lr` is multiplied by the square root of the batch size over 8,192.",
    )
    loss: Literal["pointwise", "hinge", "softmax"] = Field(
        "pointwise", description="Squared error or binary cross-entropy; in ranking, also the other two."
    )
    margin: PositiveFloat = Field(0.5, description="Of the hinge loss.")
    negatives: PositiveInt = Field(4, description="In ranking, the negatives drawn for each positive.")
    softmax_items: PositiveInt = Field(
        16_384,
        description="With `softmax`, the negatives that a step shares; all items, if there are no more.",
    )
    precision: Literal["auto", "bf16", "fp32", "fp64"] = Field(
        "auto",
        description="Of the arithmetic. `auto` is bf16 where every worker is fast in it, else fp32. "
        "Weights and reported scores are at least fp32.",
    )
    optimizer: Literal["adam", "kernel_adam", "sgd"] = Field(
        "adam", description="For the dense layers: AdamW, kernel Adam, or SGD, which has no decay."
    )
    lr: PositiveFloat = Field(0.001, description="The learning rate for the dense layers.")
    weight_decay: NonNegativeFloat = Field(0.01, description="AdamW's weight decay, for the dense layers.")
    table_optimizer: Literal["adagrad", "adam", "kernel_adam", "sgd"] = Field(
        "adagrad",
        description="For the tables: row-wise Adagrad, lazy Adam or kernel Adam, or SGD. "
        "Only looked-up rows change.",
    )
    table_lr: PositiveFloat = Field(
        0.05, description="The learning rate for the tables. The defaults suit Adagrad."
    )
    bias_pace: PositiveFloat = Field(1, description="The ids' biases get this many times `table_lr`.")
    table_warmup: NonNegativeInt = Field(
        0,
        description="The steps over which the tables' rate rises from 0. Without it, the first steps of "
        "many fields add up and overshoot.",
    )
    kernel_start: NonNegativeInt = Field(200, description="Up to this step, kernel Adam is Adam.")
    kernel_width: PositiveInt = Field(100, description="Of kernel Adam's Gaussian, in steps.")
    l2: NonNegativeFloat = Field(0.0, description="Each looked-up vector adds l2 times its squared norm.")
    id_l2: NonNegativeFloat = Field(
        0.0, description="A further penalty that each id, and each category of context, pays once an epoch."
    )
    time_l2: NonNegativeFloat = Field(0.0, description="The same, for each period of a time field.")
    dense_l2: NonNegativeFloat = Field(0.0, description="The same, for the dense layers' matrices.")
    averaging: NonNegativeFloat = Field(
        1.0,
        description="The span, in epochs, of the weights' running average, which is what gets evaluated "
        "and saved. At most 10,000 steps; 0 turns it off. It doubles a table's memory, so tables over 1 GiB "
        "are not averaged.",
    )
    unknown_share: float = Field(
        0.01,
        ge=0,
        lt=1,
        description='The share of ids and context categories that are replaced by "unknown" in training, '
        "so that new ones have a trained row.",
    )
    checkpoint_seconds: PositiveFloat = Field(
        600, description="The most training between checkpoints. There is one after each epoch too."
    )

    def get_batch_size(self, example_count: int, max_auto_batch_size: int = MAX_AUTO_BATCH_SIZE) -> int:
        """Resolve `auto`. Beyond LARGE_BATCH_SIZE, it grows only while an epoch keeps 1,000 steps."""
        if self.batch_size != "auto":
            return self.batch_size
        base_size = min(max(example_count // 200, 1024), LARGE_BATCH_SIZE)
        return max(base_size, min(example_count // 1000, max_auto_batch_size))

    def get_dense_lr_factor(self, batch_size: int) -> float:
        """Return the factor of `lr` that compensates for the fewer steps of a large automatic batch size."""
        return max(1.0, batch_size / LARGE_BATCH_SIZE) ** 0.5 if self.batch_size == "auto" else 1.0

    @field_validator("batch_size", mode="wrap")
    @classmethod
    def _explain_both_kinds(cls, value: object, check: ValidatorFunctionWrapHandler) -> object:
        try:
            return check(value)
        except ValidationError:
            raise ValueError(f"give a whole number above 0, or auto, not {value!r}") from None

    @model_validator(mode="after")
    def _have_weights(self) -> Self:
        if not (self.epochs or self.warm_start):
            raise ValueError("epochs must be at least 1, unless there is a warm_start")
        return self


class ClusterConfig(Section):
    """Where training runs. Nothing here changes what is computed."""

    workers: PositiveInt = Field(
        1,
        description="With one, and no address, training runs in the calling process; otherwise on Ray "
        "Train. At most the number of lanes: 48 for each 48 million training rows. In a sweep, the most for "
        "one trial.",
    )
    min_workers: PositiveInt | None = Field(
        None, description="On a running cluster, go on with as few as these while there is no room for all."
    )
    retries: NonNegativeInt = Field(3, description="How often a run goes on after losing a worker or a node.")
    backend: Literal["torch", "horovod"] = Field("torch", description="What carries the collectives.")
    address: Location | None = Field(
        None,
        description="A running Ray cluster; for `submit`, its dashboard's URL. A private one when unset.",
    )
    kubernetes: KubernetesConfig | None = Field(None, description="For `submit`, in place of an address.")
    gpus: int = Field(
        0,
        ge=0,
        le=1,
        description="GPUs for each worker. As an override, it also puts "
        "`recommend`, `predict` and the other commands on a GPU.",
    )
    cpus: PositiveInt | None = Field(None, description="Threads for each worker. An even share when unset.")
    memory: Annotated[ByteSize, Field(gt=0)] | None = Field(
        None,
        description="For each worker, as in `16GB`. When unset: its GPU's, or an even share of its node's or "
        "container's. The planner goes by it; nothing enforces it.",
    )
    placement: Literal["auto", "replicated", "table_wise", "row_wise"] = Field(
        "auto", description="Each table on every worker, whole on one, or split by row; or as planned."
    )

    @model_validator(mode="after")
    def _have_a_range(self) -> Self:
        if self.fewest_workers > self.workers:
            raise ValueError(f"min_workers is above workers, which is {self.workers}")
        if self.address and self.kubernetes:
            raise ValueError("set either address or kubernetes")
        return self

    @property
    def has_jobs_api(self) -> bool:
        return (self.address or "").startswith(("http://", "https://"))

    @property
    def uses_ray(self) -> bool:
        return self.workers > 1 or bool(self.address)

    @property
    def fewest_workers(self) -> int:
        return self.min_workers or self.workers


class EvalConfig(Section):
    """How a ranking is judged."""

    k: list[PositiveInt] = Field(
        [10], min_length=1, description="The cut-offs. NDCG at the first one picks the epoch."
    )
    candidates: Annotated[Literal["all"] | int | Location, Field(union_mode="left_to_right")] = Field(
        "all", description="What held-out items compete with: `all`, a number to sample, or a file."
    )

    @field_validator("k", mode="before")
    @classmethod
    def _allow_one(cls, k: object) -> object:
        return k if isinstance(k, list | tuple) else [k]

    @field_validator("candidates")
    @classmethod
    def _sample_some(cls, candidates: int | str) -> int | str:
        if isinstance(candidates, int) and candidates < 1:
            raise ValueError("sample at least 1")
        return candidates

    @property
    def sample(self) -> int | None:
        return self.candidates if isinstance(self.candidates, int) else None

    @property
    def candidates_file(self) -> str | None:
        return self.candidates if isinstance(self.candidates, str) and self.candidates != "all" else None


class Config(Section):
    """Everything that defines a run."""

    output: Location = Field(description="The run's folder: a path, or an s3:// URL.")
    seed: Seed = Field(0, description="Keys the initial weights, the batches, the negatives and a sweep.")
    task: Task = Field(description="Predict a rating, rank the catalogue, or predict a click.")
    data: DataConfig
    model: dict[str, Any] = Field({}, description="`name`, and that model's own options.")
    train: TrainConfig = TrainConfig()
    cluster: ClusterConfig = ClusterConfig()
    eval: EvalConfig = EvalConfig()
    tune: TuneConfig = TuneConfig()
    compare: CompareConfig = CompareConfig()

    @property
    def headline(self) -> str:
        """The metric that picks the epoch and the trial."""
        return {"rating": "rmse", "click": "logloss", "ranking": f"ndcg@{self.eval.k[0]}"}[self.task]

    @property
    def sign(self) -> int:
        """Times the headline metric, it is a loss: less is better."""
        return -1 if self.task == "ranking" else 1

    def loss(self, metrics: Mapping[str, float]) -> float:
        return self.sign * metrics[self.headline]

    @model_validator(mode="after")
    def _have_needed_columns(self) -> Self:
        interactions = self.data.interactions
        if interactions and self.task != "ranking" and not interactions.label:
            raise ValueError(f"task={self.task} needs data.interactions.label, the column of {self.task}s")
        if interactions and self.data.filter.min_label is not None and not interactions.label:
            raise ValueError("data.filter.min_label needs data.interactions.label")
        if self.task != "ranking" and self.train.loss != "pointwise":
            raise ValueError(f"train.loss={self.train.loss} needs task=ranking")
        return self
