"""What shapes a run's training besides its schedule, so that a resumed run can say what has changed."""

import json
import math
import zlib
from collections.abc import Iterable, Mapping
from datetime import date
from numbers import Number
from pathlib import PurePath
from typing import Any

from datasets import Dataset
from peft import PeftModel

from grpokit.config import GRPOConfig
from grpokit.config.secrets import without_secrets
from grpokit.config.trl_fields import OBJECTIVE_FIELDS
from grpokit.data import checksums
from grpokit.data.images.messages import COLUMNS as IMAGE_COLUMNS
from grpokit.data.images.messages import column_images
from grpokit.data.rows import DatasetRows
from grpokit.data.streams import preview
from grpokit.model.places import Model
from grpokit.model.reference import checksum_of

_IN_OPTIMIZER = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
_SETTINGS = f"""
    {" ".join(_IN_OPTIMIZER)} {" ".join(OBJECTIVE_FIELDS)}
    optim optim_args lr_scheduler_type lr_scheduler_kwargs warmup_steps
    max_grad_norm bf16 fp16 master_weights cast_lm_head_to_fp32 router_aux_loss_coef max_completion_length temperature
    top_p top_k min_p repetition_penalty generation_kwargs chat_template_kwargs max_tool_calling_iterations
    dynamic_sampling dynamic_sampling_max_rounds routing_replay max_image_pixels"""
_ABOUT_AN_ADAPTER = ("base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode")
_FROZEN = "the checksum of the frozen base model"
_SAMPLED_PROMPTS = 64
_COMPARED_ROWS = 100_000  # Of a longer dataset, this many at even distances.

Recipe = dict[str, Any]  # in the form that JSON gives back, with functions by name


def recipe_of(args: GRPOConfig, model: Model, plugins: Mapping[str, object], dataset: Any) -> Recipe:
    values = {name: getattr(args, name) for name in _SETTINGS.split()}
    if not str(getattr(args.lr_scheduler_type, "value", "")).startswith("constant"):
        values |= {"max_steps": args.max_steps, "num_train_epochs": args.num_train_epochs}
    if isinstance(model, PeftModel):
        adapter = model.active_peft_config.to_dict().items()
        values |= {f"the adapter's {name}": value for name, value in adapter if name not in _ABOUT_AN_ADAPTER}
    rows = preview(dataset)
    sampled = [rows[i] for i in _spread(len(rows), _SAMPLED_PROMPTS)]
    values |= plugins
    values["the checksum of train_dataset's prompts"] = checksums.checksum_of([row.get("prompt") for row in sampled])
    if any(images := list(map(column_images, sampled))):
        values["the checksum of train_dataset's images"] = checksums.checksum_of(images)
    values["the checksum of train_dataset's rows, answers included,"] = _checksum_of_rows(rows)
    values[_FROZEN] = checksum_of(weight for weight in model.parameters() if not weight.requires_grad)
    return dict(json.loads(json.dumps(without_secrets(values), default=_plain, skipkeys=True)))


def differences(saved: Recipe, recipe: Recipe, gained_encoders: bool) -> list[str]:
    """With `gained_encoders`, the model has more layers than the checkpoint's, and trains the same."""
    found = []
    for name, value in recipe.items():
        if gained_encoders and name in (_FROZEN, "the adapter's target_modules"):
            continue
        if saved.get(name, value) != value:
            outcome = " (the checkpoint wins)" if name in _IN_OPTIMIZER else ""
            found.append(f"{name} was {saved[name]!r:.80} and is {value!r:.80}{outcome}")
    return found


def _checksum_of_rows(rows: DatasetRows) -> int:
    chosen: Iterable[Mapping[str, Any]]
    if isinstance(rows, Dataset):  # It reads many rows at once, and would decode every image.
        media = [name for name, feature in rows.features.items() if getattr(feature, "decode", False)]
        media += [name for name in IMAGE_COLUMNS if name in rows.features and name not in media]
        chosen = rows.remove_columns(media).select(_spread(len(rows), _COMPARED_ROWS), keep_in_memory=True)
    else:
        chosen = (rows[i] for i in _spread(len(rows), _COMPARED_ROWS))
    checksum = 0
    for row in chosen:
        given = ((name, value) for name, value in row.items() if value is not None and name not in IMAGE_COLUMNS)
        columns = sorted((str(name), value) for name, value in given)
        checksum = zlib.crc32(json.dumps(columns, default=_cell, skipkeys=True).encode(), checksum)
    return checksum


def _spread(length: int, count: int) -> range:
    return range(0, length, math.ceil(length / count) or 1)


def _cell(value: Any) -> Any:
    """Other objects stand in by their type, as their text may hold an address."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value) if isinstance(value, bytes | Number | date | PurePath) else _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, set):
        return sorted(map(str, value))
    return getattr(value, "__name__", type(value).__name__)
