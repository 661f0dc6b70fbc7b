"""Runs all of ONNX's backend node cases: `python -m benchmarks.conformance`."""

import sys
from collections import Counter

import onnx

from tests.node_cases import check, excuse, node_cases


def main():
    passes, failures, surprises = Counter(), Counter(), 0
    for case in node_cases():
        try:
            passes["native" if check(case) else "with onnx.reference"] += 1
        except Exception as error:
            surprises += not excuse(case)
            failures[excuse(case) or f"UNEXPECTED: {case.name}: {error!r:.200}"] += 1
    passed, total = passes.total(), len(node_cases())
    print(f"onnx {onnx.__version__}: {passed} of {total} pass ({passed / total:.1%})")
    for label, count in (*passes.items(), *failures.most_common()):
        print(f"{count:6} {label}")
    return bool(surprises)


if __name__ == "__main__":
    sys.exit(main())
