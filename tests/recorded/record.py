"""Record the cases that have no record: from `tests/`, run `python -m recorded.record [NAME ...]`.

A record is the reference for later versions, so it is never overwritten. After an intended change of a result, edit
that entry of the JSON file, or delete the case's two files and record it again. Give the reason in the commit.
"""

import json
import sys
from contextlib import suppress

from recorded import results
from recorded.cases import CASES

import ou_pymc as ou

SEED, SAVED_DRAWS, REFERENCE_DRAWS = 1, 40, 2000


def find_existing_files(name):
    return [path for path in (results.get_fit_path(name), results.get_json_path(name)) if path.exists()]


def compute_supported_results(functions, argument):
    values = {}
    for key, function in functions.items():
        with suppress(ou.Unsupported):
            values[key] = function(argument)
    return values


def record_case(name):
    if existing := find_existing_files(name):
        raise FileExistsError(f"{existing[0]} exists, and records are never overwritten.")
    case, fit_path = CASES[name], results.get_fit_path(name)
    results.sample_posterior(case, seed=SEED, draws=SAVED_DRAWS).save(fit_path)
    try:
        fit, reference = ou.open_fit(fit_path), results.sample_posterior(case, seed=SEED, draws=REFERENCE_DRAWS)
        record = {
            **compute_supported_results(results.FIT_RESULTS, fit),
            **compute_supported_results(results.CASE_RESULTS, case),
            **compute_supported_results(results.LIKELIHOOD_RESULTS if case.params else {}, case),
            "saved_evidence": fit.evidence,
            "reference_evidence": reference.evidence,
            "reference_means": results.compute_posterior_means(reference),
        }
        lines = [f'"{key}": {json.dumps(value)}' for key, value in results.convert_to_json(record).items()]
        results.get_json_path(name).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    except BaseException:
        fit_path.unlink()
        raise


if __name__ == "__main__":
    results.RECORD_DIRECTORY.mkdir(exist_ok=True)
    for case_name in sys.argv[1:] or [name for name in CASES if not find_existing_files(name)]:
        record_case(case_name)
        print(f"Recorded {case_name}", flush=True)
