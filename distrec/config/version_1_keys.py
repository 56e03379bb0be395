"""Frozen data: the settings of config version 1, in the order in which it hashed them. Never edit it.

A key that ends in ".*" also stands for the keys beneath it, which the user names.
"""

_SOURCE_KEYS = (
    *("separator", "columns", "quote", "escape", "encoding", "missing", "date_order", "path"),
    *("categorical", "numeric", "multi.*", "hash_rows.*"),
)
_INTERACTIONS_KEYS = (*_SOURCE_KEYS, "user", "item", "label", "time", "time_unit")
_ATTRIBUTES_KEYS = (*_SOURCE_KEYS, "id", "title")
TRAIN_KEYS = (
    *("epochs", "warm_start", "replay", "patience", "refit", "batch_size", "loss", "margin", "negatives"),
    *("softmax_items", "precision", "optimizer", "lr", "weight_decay", "table_optimizer", "table_lr"),
    *("bias_pace", "table_warmup", "kernel_start", "kernel_width", "l2", "id_l2", "time_l2", "dense_l2"),
    *("averaging", "unknown_share"),
)
MODEL_KEYS = {
    "fusion": "name members output dim history length raters rated layers dropout cross_layers width without",
    "fm": "name members output dim history length raters rated",
    "dnn": "name members output dim history length raters rated layers dropout",
    "wide_deep": "name members output dim history length raters rated layers dropout",
    "deepfm": "name members output dim history length raters rated layers dropout",
    "dcn": "name members output dim history length raters rated layers dropout cross_layers",
    "mf": "name members output dim",
    "gmf": "name members output dim",
    "mlp": "name members output layers dropout dim",
    "neumf": "name members output layers dropout gmf_dim mlp_dim pretrain",
    "dlrm": "name members output dim bottom layers interaction cross_layers rank",
    "genre_mf": "name members output categories layers",
    "svdpp": "name members output dim length",
    "lrml": "name members output dim memories",
    "sasrec": "name members output dim blocks heads length dropout",
    "long_short": "name members output dim length omega blocks max_norm",
    "tcup": "name categories centre bound iterations weights",
    "hosvd": "name categories dim category_dim",
    "precon": "name categories dim category_dim iterations",
    "als": "name iterations dim l2 l2_power bias_l2",
    "ials": "name iterations dim unobserved balance l2 l2_power",
    "user_knn": "name neighbours similarity shrinkage",
    "item_knn": "name neighbours similarity shrinkage",
    "ease": "name l2",
    "popular": "name damping",
}
"""Each model's options, separated by spaces."""


def list_version_1_keys(model_name: str) -> list[str]:
    """Return the dotted keys. An optional section that is null appears under its own key."""
    return [
        *("seed", "task", "data.interactions"),
        *(f"data.interactions.{key}" for key in _INTERACTIONS_KEYS),
        "data.users",
        *(f"data.users.{key}" for key in _ATTRIBUTES_KEYS),
        "data.items",
        *(f"data.items.{key}" for key in _ATTRIBUTES_KEYS),
        *("data.dataset", "data.root", "data.bad_rows", "data.time_fields"),
        *(
            f"data.filter.{key}"
            for key in ("keep.*", "drop.*", "min_label", "min_user_rows", "min_item_rows")
        ),
        *(f"data.split.{key}" for key in ("method", "validation", "test", "seed")),
        "data.min_count",
        *(f"model.{key}" for key in MODEL_KEYS.get(model_name, "").split()),
        *(f"train.{key}" for key in TRAIN_KEYS),
        *("eval.k", "eval.candidates"),
    ]
