"""The `grpokit` command, making the choices that it would make on a T4. It takes that command's arguments."""

import sys
from typing import Any
from unittest.mock import patch

from benchmarks.small_card import choose_as_a_t4
from grpokit import GRPOTrainer, cli


def main() -> int:
    choose_as_a_t4()
    train = GRPOTrainer.train

    def train_and_tell(trainer: GRPOTrainer, **options: Any) -> Any:
        result = train(trainer, **options)
        scaler = trainer.accelerator.scaler
        print(f"Weights in {trainer.model.dtype}, fp16={trainer.args.fp16}, loss scale {scaler and scaler.get_scale()}")
        for name, reason in trainer.fast_paths.items():
            print(f"{name}: {reason or 'on'}")
        return result

    with patch.object(GRPOTrainer, "train", train_and_tell):
        return cli.main()


if __name__ == "__main__":
    sys.exit(main())
