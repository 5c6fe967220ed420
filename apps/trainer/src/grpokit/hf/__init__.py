"""The joints with `transformers.Trainer`, and the attributes of TRL's trainer."""
