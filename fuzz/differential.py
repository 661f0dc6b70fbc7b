"""Compares optimize, compile and stream with ONNX Runtime, on random models."""

import sys

from fuzz import campaign
from fuzz.cases import SOURCES, make_case, source_of, standard_cases
from fuzz.judging import judge
from fuzz.shrinking import shrunk, write_case
from fuzz.worker import Died, Verdict, Worker

_REPEATS = 3


def try_case(worker, source, number, folder, exported=0):
    try:
        case = worker.call(make_case, source, number, exported)
    except Died as death:
        return Verdict("no reference", death.verdict.detail)  # Making a case takes no loopwise.
    verdict = worker.verdict(judge, case)
    if verdict.kind not in (*campaign.FAULTS, "disputed"):
        return verdict
    # A reference may have damaged the process in an earlier case.
    worker.stop()
    if any(worker.verdict(judge, case).kind == verdict.kind for _ in range(_REPEATS)):
        case, verdict = shrunk(case, verdict, worker)
    else:
        verdict = Verdict("unrepeatable", f"{verdict.kind}: {verdict.detail}")
    write_case(case, verdict, folder / f"{verdict.kind}-{number}")
    operators = " ".join(node.op_type for node in case.model.graph.node[:8])
    return Verdict(verdict.kind, f"{case.way} {case.target} {operators}: {verdict.detail}")


def main():
    parser = campaign.arguments(__doc__)
    parser.add_argument("--source", choices=SOURCES, help="make all cases of this kind")
    parser.add_argument("--exported", type=float, default=0.1, help="the share for other machines")
    flags, worker = parser.parse_args(), Worker()
    if any((flags.source or source_of(n)) == "standard" for n in flags.case or range(100)):
        standard_cases()  # Once, for all workers.

    def numbered(number):
        source = flags.source or source_of(number)
        return source, try_case(worker, source, number, flags.out, flags.exported)

    return campaign.run(flags, worker, numbered)


if __name__ == "__main__":
    sys.exit(main())
