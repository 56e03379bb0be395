"""A sweep, checked and with its data prepared: all that it takes to turn a point into a job."""

from dataclasses import dataclass, field

from distrec.config import Config, TuneConfig, Values, differences, settings_of, values_of, with_values
from distrec.data.layout import Manifest
from distrec.run_folder import Job, Owner, RunFolder, RunIdentity
from distrec.search.space import Space
from distrec.storage import FileDigest, Place
from distrec.tuning.work import Footprint

_YARDSTICK_KEYS = (
    *("task", "eval", "data.split", "data.filter", "data.dataset", "data.root"),
    *(f"data.interactions.{key}" for key in ("path", "user", "item", "label", "time", "time_unit")),
)


def begin_run(job: Job) -> None:
    """Make its folder that of a normal run. The sweep or comparison has checked the data."""
    job.run.claim(job.config, job.prepared.name, lambda earlier: [])
    job.run.amend(inputs=Manifest.load(job.prepared).inputs)


def is_run_of(job: Job) -> bool:
    """Whether its folder was begun with the same settings."""
    folder = job.run.path
    if not RunIdentity.is_in(folder):
        return False
    return not differences(RunIdentity.load(folder).settings, settings_of(job.config))


def is_yardstick(key: str) -> bool:
    """Whether runs that differ in it are scored on different things."""
    return any(f"{key}.".startswith(f"{own}.") or own.startswith(f"{key}.") for own in _YARDSTICK_KEYS)


def is_structural(key: str) -> bool:
    """Whether a value of it needs data or defaults of its own."""
    return key in ("model.name", "train.loss", "train.refit") or key.startswith("data.")


@dataclass(frozen=True)
class Variant:
    """A config, with its model's defaults filled in, and its prepared data."""

    config: Config
    prepared: Place
    footprint: Footprint
    """Of its largest trial."""
    structure: Values = field(default_factory=dict)
    """Its values for the structural keys of the space."""
    refit_on: Place | None = None

    def with_values(self, values: Values) -> Config:
        """Options of other models are left out."""
        known = values_of(self.config)
        return with_values(self.config, {key: value for key, value in values.items() if key in known})

    def job(self, values: Values, run: RunFolder, owner: Owner) -> Job:
        return Job(
            self.with_values(values | {"output": str(run.path)}), self.prepared, run, owner, self.refit_on
        )


@dataclass(frozen=True)
class Plan:
    tune: TuneConfig
    space: Space
    variants: list[Variant]
    start: Values
    """The config as it was given."""

    @property
    def config(self) -> Config:
        """For what all trials share, such as the seed and the metric."""
        return self.variants[0].config

    @property
    def inputs(self) -> list[FileDigest]:
        manifests = map(Manifest.load, dict.fromkeys(variant.prepared for variant in self.variants))
        return [file for manifest in manifests for files in manifest.inputs.values() for file in files]

    def variant(self, values: Values) -> Variant:
        return next(v for v in self.variants if all(values[key] == own for key, own in v.structure.items()))
