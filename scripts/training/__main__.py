"""Time a training step of a transformer, with all ranks on one GPU, and compare it with the targets.

    python -m scripts.training --json sliced.json
    launch/with-mps.sh python -m scripts.training --json mps.json
    python -m scripts.training --report sliced.json mps.json

It starts its own ranks. NCCL must be a release that lets ranks share a GPU: name it in LD_PRELOAD.
"""

import argparse
import json
import math
import os
import sys
import time
from pathlib import Path

from . import report
from .results import NONE, OURS, PEERS, Case, Run

# A peer that hangs is killed, which can spoil an MPS server, so peers come last.
CASES = [
    *(Case(name, backend) for backend in (NONE, OURS) for name in report.TITLES),
    Case("pipeline", OURS),
    Case("pipeline", OURS, "staged"),
    Case("pipeline", "gloo", "staged"),
    *(Case(name, backend) for backend in PEERS for name in report.TITLES),
]


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m scripts.training", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="PARALLELISM:BACKEND[:VARIANT]", help="by default, those of the targets")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="the CPU gets a tiny model, and no targets")
    add("--ranks", type=int, choices=(2, 4, 8), default=4)
    add("--layers", type=int, default=4)
    add("--steps", type=int, default=report.LEAST_STEPS, help="how many are counted")
    add("--timeout", type=float, default=30, help="seconds without a step, after which a case has hung")
    add("--time-limit", type=float, default=math.inf, help="seconds, after which no step begins")
    add("--json", type=Path, help="where to write every step's time")
    add("--report", type=Path, nargs="+", metavar="JSON", help="print the table of earlier runs, and time nothing")
    return parser


def chosen_cases(options: argparse.Namespace) -> list[Case]:
    from .parallel import PARALLELISMS
    from .variants import VARIANTS

    cases = []
    for text in options.cases:
        parallelism, _, rest = text.partition(":")
        backend, _, variant = rest.partition(":")
        if parallelism not in PARALLELISMS or backend not in (NONE, OURS, *PEERS) or variant not in VARIANTS:
            known = (", ".join(filter(None, names)) for names in (PARALLELISMS, (NONE, OURS, *PEERS), VARIANTS))
            parser().error("{!r} is no case. Parallelisms: {}. Backends: {}. Variants: {}.".format(text, *known))
        cases.append(Case(parallelism, backend, variant))
    return cases or [case for case in CASES if options.device == "cuda" or case.backend != "nccl"]


def measure(options: argparse.Namespace) -> Run:
    start = time.monotonic()
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # CUDA must not start before the fork
    import torch
    import torch._dynamo  # or each rank would import it, in its first optimizer

    from .job import Job

    under_mps = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists()
    placement = report.CPU if options.device == "cpu" else report.MPS if under_mps else report.SLICED
    job, run = Job(options, start + options.time_limit), Run(placement=placement, description="", results=[])
    for result in job.results(chosen_cases(options)):
        print(f"{time.monotonic() - start:3.0f} s  {report.line(result)}", file=sys.stderr, flush=True)
        run["results"].append(result)
        run["description"] = (
            f"{job.device_name}, PyTorch {torch.__version__}, {options.ranks} ranks, {options.layers} layers, "
            f"{options.steps} steps"
        )
        if options.json:
            options.json.write_text(json.dumps(run))
    return run


def main() -> None:
    options = parser().parse_args()
    if options.steps < 1 or options.layers < options.ranks:
        parser().error("there must be a step, and a layer for each rank")
    if options.report:
        print(report.table([json.loads(path.read_text()) for path in options.report]))
        return
    run = measure(options)
    print(report.table([run]))
    sys.exit(any("failure" in each and OURS in each["case"] for each in run["results"]))


if __name__ == "__main__":
    main()
