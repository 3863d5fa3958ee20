"""How often a verdict on a hard problem is false, or missed. No time is measured."""

import jax
import numpy as np

from .verdict_problems import FAMILIES, count_verdicts, run_family

BATCH_SIZE, BATCH_COUNT = 120, 60  # For each family and precision: 100,800 problems in all.


def print_verdict_table():
    print(
        "| Problems | Precision | Runs | `CONVERGED` | False | Missed |\n|---|---|--:|--:|--:|--:|"
    )
    for name, draw in FAMILIES.items():
        for dtype in (np.float32, np.float64):
            with jax.enable_x64(dtype is np.float64):
                batches = (
                    run_family(draw, 1000 + i, BATCH_SIZE, dtype) for i in range(BATCH_COUNT)
                )
                counts = np.sum([count_verdicts(*batch) for batch in batches], axis=0)
            print(f"| {name} | {dtype.__name__} |", *(f"{x:,} |" for x in counts), flush=True)
