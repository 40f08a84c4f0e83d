"""The report of `headway check`."""

import math

from headway.check.compare import Finding
from headway.loadtest.speed import PROMPT_TOKENS, Limits, Speed
from headway.web.sheet import Sheet, Table, number


def kernels_sheet(model: str, setup: dict[str, str], findings: list[Finding]) -> Sheet:
    passed = all(finding.passed for finding in findings)
    rows = [
        [
            finding.case,
            f"{finding.typical_error:.4f} of {finding.typical_limit:.4f}",
            f"{finding.worst_error:.4f} of {finding.worst_limit:.4f}",
            "right" if finding.passed else "WRONG",
        ]
        for finding in findings
    ]
    header = ["steps", "median error", "worst error", "verdict"]
    return Sheet(
        f"{model}: the kernels {'match the reference' if passed else 'give WRONG numbers'}",
        {"passed": passed, "model": model, "setup": setup, "kernels": list(map(_data, findings))},
        [
            Table("Setup", "as found", list(setup.items())),
            Table("Kernels against the reference", "measured", rows, header),
        ],
        [
            "An error is in logprobs, as a share of the logits' standard deviation, and stands "
            "beside the most that rounding could explain."
        ],
    )


def speed_sheet(limits: list[Limits], speeds: list[Speed]) -> Sheet:
    is_cpu = limits[0].threads is not None
    threads = ["threads"] if is_cpu else []
    limit_rows = [
        [
            *[str(each.threads)] * is_cpu,
            number(each.bytes_per_second / 1e9),
            _share(each.bandwidth_share),
            number(each.operations_per_second / 1e12),
            _share(each.arithmetic_share),
        ]
        for each in limits
    ]
    speed_rows = [
        [
            each.work,
            str(each.threads if is_cpu else each.sequences),
            number(each.tokens_per_second),
            _share(each.share),
            each.limit,
        ]
        for each in sorted(speeds, key=lambda each: each.work)
    ]
    speed_header = ["work", "threads" if is_cpu else "sequences", "tokens/s", "share", "of limit"]
    whole = "one thread's figure times the threads" if is_cpu else "the card's published figure"
    return Sheet(
        "Speed",
        {"limits": [each._asdict() for each in limits], "speeds": [s._asdict() for s in speeds]},
        [
            Table("Machine", "measured", limit_rows, [*threads, "GB/s", "share", "TOP/s", "share"]),
            Table("Model", "measured", speed_rows, speed_header),
        ],
        [
            f"The machine's shares are of {whole}. The model's are of the most that the measured "
            f"bandwidth and arithmetic allow. Prompts have {PROMPT_TOKENS} tokens."
        ],
    )


def _data(finding: Finding) -> dict[str, object]:
    """JSON has no infinity, which is the error of logits that are not finite."""
    values = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in finding._asdict().items()
    }
    return {**values, "passed": finding.passed}


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"
