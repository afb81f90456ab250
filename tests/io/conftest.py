import numpy as np
import pandas as pd
import pytest

from somscape._data import schema


@pytest.fixture
def small_chunks(monkeypatch):
    """Cut tables into chunks of 16 to 64 rows, so that small files have many."""
    monkeypatch.setattr(schema, "_CHUNK_VALUES", 128)
    monkeypatch.setattr(schema, "_WIDE_CHUNK_ROWS", 16)


@pytest.fixture
def customers():
    rng = np.random.default_rng(3)
    return pd.DataFrame(
        {
            "customer_id": np.arange(150) + 1000,
            "zip": [f"{code:05}" for code in rng.integers(7, 20_000, 150)],
            "name": [f'Zoë "{i}", Esq;\nline two' if i % 7 == 3 else f"n{i}" for i in range(150)],
            "joined": pd.date_range("2020-01-01", periods=150),
            "income": rng.normal(5000, 4000, 150).round(2),
            "age": rng.integers(20, 70, 150),
            "score": rng.normal(size=150).round(4),
        }
    )
