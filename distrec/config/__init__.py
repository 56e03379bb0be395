"""The typed config, and how it is read from YAML and `key=value` overrides."""

from distrec.config.data import Attributes, DataConfig, Interactions, Source, Split, TextFormat
from distrec.config.filters import Bounds, Condition, Filter
from distrec.config.keys import Values, differences, settings_of, values_of
from distrec.config.loading import ConfigLike, dump_yaml, load_config, validate, with_values
from distrec.config.run import ClusterConfig, Config, EvalConfig, Task, TrainConfig
from distrec.config.section import Section
from distrec.config.sweeps import CompareConfig, Dimension, TuneConfig

__all__ = [
    "Attributes",
    "Bounds",
    "ClusterConfig",
    "CompareConfig",
    "Condition",
    "Config",
    "ConfigLike",
    "DataConfig",
    "Dimension",
    "EvalConfig",
    "Filter",
    "Interactions",
    "Section",
    "Source",
    "Split",
    "Task",
    "TextFormat",
    "TrainConfig",
    "TuneConfig",
    "Values",
    "differences",
    "dump_yaml",
    "load_config",
    "settings_of",
    "validate",
    "values_of",
    "with_values",
]
