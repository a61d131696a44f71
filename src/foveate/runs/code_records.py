"""The digests that a run stores of the code and settings of its models, attacks and threat."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import pandas as pd

from foveate.core import rng
from foveate.execution.code_digest import OPAQUE_KEY, digest_code
from foveate.execution.runner import Runner
from foveate.runs import distributed
from foveate.runs.directory import RunDirectory

_MAX_LISTED_CHANGES = 3


def verify_code(run_directory: RunDirectory, components: Mapping[str, object]) -> None:
    """Record the digests of new `components`, and raise SettingsConflict if a known one differs.

    `components` are runners, attacks, threats or foveations, by their names in the error message.
    If one holds an object that cannot be digested, only a directory that the user chose is reused.
    """
    records = run_directory.record.setdefault("code", {})
    allows_opaque = not (run_directory.is_default_path and run_directory.has_results())
    final_keys = set(run_directory.read_table("code", "code").get("digest", ()))
    for name, component in components.items():
        digests = _digest_component(component)
        run_directory.require_settings(allows_opaque or OPAQUE_KEY not in digests, OPAQUE_KEY)
        stored = records.setdefault(name, digests)
        changed = sorted(key for key in digests | stored if digests.get(key) != stored.get(key))
        run_directory.require_settings(
            not changed or rng.hash_to_key(name, digests) in final_keys,
            f"a different {name}: it differs in {', '.join(changed[:_MAX_LISTED_CHANGES])}",
        )


@contextmanager
def record_final_code(
    run_directory: RunDirectory, components: Mapping[str, object]
) -> Iterator[None]:
    """On exit, let `verify_code` accept the final state of `components`, which may log or cache."""
    try:
        yield
    finally:
        if distributed.get_rank() == 0 and "code" in run_directory.record:
            stored = run_directory.record["code"]
            final_keys = [
                rng.hash_to_key(name, digests)
                for name, component in components.items()
                if (digests := _digest_component(component)) != stored.get(name)
            ]
            if final_keys:
                run_directory.add_part("code", [], {"code": pd.DataFrame({"digest": final_keys})})


def get_component_name(defence: str) -> str:
    """Return the name under which the model of `defence` is recorded."""
    return "model" if defence == "none" else f"model as {defence!r}"


def _digest_component(component: object) -> dict[str, str]:
    if isinstance(component, Runner):
        return digest_code(component.model, component.volatile)
    return digest_code(component)
