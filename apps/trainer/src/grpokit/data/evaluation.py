"""The prompts of an evaluation, which have the same seeds every time."""

from typing import Any

from torch.utils.data import DataLoader

from grpokit.config import GRPOConfig, settings
from grpokit.data.prompts import PromptReader
from grpokit.data.rows import DatasetRows
from grpokit.data.schedule import derive_seed


def evaluation_batches(rows: DatasetRows, reader: PromptReader, args: GRPOConfig) -> DataLoader:
    """Batches of prompts, each as large as a training rollout at least."""
    draws: Any = [(index, derive_seed(args.seed, 0, index)) for index in range(len(rows))]
    completions = max(args.per_device_eval_batch_size * args.world_size, args.generation_batch_size or 0)
    size = max(1, completions // settings.eval_group_size(args))
    return DataLoader(draws, size, collate_fn=lambda batch: reader.read(rows, batch))
