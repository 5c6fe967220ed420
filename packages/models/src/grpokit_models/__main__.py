"""`python -m grpokit_models` prints the table of models."""

from grpokit_models.table import models_table

if __name__ == "__main__":
    print(models_table())
