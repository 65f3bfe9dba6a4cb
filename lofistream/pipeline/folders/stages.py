"""Stage names. Each is made from all that its stage depends on, so stale work is never reused."""

from typing import Any

from lofistream.naming import digest
from lofistream.version import FORMAT

_SPECTRAL = ("linear", "weights", "center", "deflate", "order", "null_draws")


def stage_names(inputs: dict[str, dict[str, Any]]) -> list[str]:
    names, chain = [], digest(FORMAT)
    for stage, values in inputs.items():
        chain = digest(chain, values)
        names.append(f"{stage}-{chain}")
    return names


def spectrum_name(before: str, inputs: dict[str, Any], *, any_rank: bool = False) -> str:
    """The name of a layer's solve, from the stage `before` it and the layer's `inputs`."""
    own = {
        key.rpartition(".")[2]: value for key, value in inputs.items() if key.startswith("layers.")
    }
    solver = {
        key: value for key, value in inputs.items() if key.startswith(("solver.", "seeds.solver"))
    }
    rank = None if any_rank else own["solve_rank"] or own["rank"]
    spectral = [own[key] for key in (*_SPECTRAL, "flatten", "positions") if key in own]
    return f"spectrum-{digest(before, rank, solver, spectral)}"


def differences(old: dict[str, dict[str, Any]], new: dict[str, dict[str, Any]]) -> list[str]:
    """What changed between two runs, in the user's words."""
    changes = {
        f"{stage} ({'added' if stage in new else 'removed'})": None
        for stage in sorted(old.keys() ^ new.keys())
    }
    for stage in (stage for stage in new if stage in old):
        for key, value in new[stage].items():
            if (before := old[stage].get(key)) != value:
                changes[key if " " in key else f"{key} ({before} -> {value})"] = None
    return list(changes)


def interim_name(stage: str, *what: Any) -> str:
    """The name of a record that is of use only until its `stage` has one."""
    return f"interim-{digest(stage, *what)}"
