"""Time every public function beside its peers, and print one table."""

import argparse
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor

from . import (
    commands,
    curvature,
    descent,
    evaluations,
    multinomial,
    sweeps,
    theory,
    training,
    tuning,
    verdicts,
)
from .timing import HEADER, describe_hardware, measure_job

MODULES = descent, multinomial, sweeps, curvature, theory, training, tuning, commands
TABLES = {
    "evaluations": evaluations.main,
    "rates": tuning.print_quality_table,
    "verdicts": verdicts.print_verdict_table,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="time only the jobs that match")
    parser.add_argument("--table", choices=TABLES, help="print this table of counts instead")
    arguments = parser.parse_args()
    if arguments.table:
        return TABLES[arguments.table]()

    # The command line's jobs start a second process, which needs a share of the GPU.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    # A new process for each job makes its first call cold, and its peak memory its own.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        print(pool.submit(describe_hardware).result(), HEADER, sep="\n\n")
        for job in (job for module in MODULES for job in module.JOBS):
            if re.search(arguments.pattern, job.name):
                rows = pool.submit(measure_job, job).result()
                print(rows, end=rows and "\n", flush=True)


if __name__ == "__main__":
    main()
