"""The estimators on small data: how soon they answer, and how well."""

from measure import compare, measure, program, report


def latency(data, repeats):
    (timed,) = compare(1, program("latency", 5 * repeats))
    for task, seconds in timed.output["fit"].items():
        report(f"Fit on 1,000 x 20, {task}", f"{seconds:.3f} s", "0.2 s", seconds <= 0.2)
    for model, seconds in timed.output["predict"].items():
        report(f"One row, {model}", f"{1e3 * seconds:.2f} ms", "2 ms", seconds <= 2e-3)
    print(f"Importing the estimators, once a process: {timed.output['import']:.1f} s")
    (helped,) = compare(5 * repeats, lambda: measure("-m", "lofistream", "--help"))
    report("`lofistream --help`", f"{helped.seconds:.2f} s", "0.3 s", helped.seconds <= 0.3)


def tables(data, repeats):
    for name in ("digits", "diabetes", "breast_cancer"):
        scores = program("tables", name)().output
        (ours, _), (linear, error) = scores["LoFi"], scores["linear"]
        measured = "; ".join(f"{model} {m:.4f} ± {e:.4f}" for model, (m, e) in scores.items())
        work = f"{name}, {'R²' if name == 'diabetes' else 'accuracy'}"
        report(work, measured, f"{linear - error:.4f}", ours >= linear - error)
