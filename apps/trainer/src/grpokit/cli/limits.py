"""How large a row or a config may be. Each limit is far above real use."""

ROW_CHARACTERS = 64_000_000
ROW_LINES = 1_000_000  # of a table
COLUMNS = 1_000
DEPTH = 64
CONFIG_CHARACTERS = 250_000

ROW_TOO_LARGE = f"the row is over the limit of {ROW_CHARACTERS:,} characters. Shorten or remove it."
TOO_MANY_LINES = f"the row is over the limit of {ROW_LINES:,} lines. Close its quote, or shorten it."
TOO_MANY_COLUMNS = f"there are more columns than the limit of {COLUMNS:,}. Keep those that rewards need."
TOO_DEEP = f"the nesting is over the limit of {DEPTH} levels. Flatten it."
