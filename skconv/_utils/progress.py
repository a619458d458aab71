"""Progress bars."""

from typing import Any


def create_progress_bar(task: str, total: int, unit: str, verbose: bool) -> Any:
    """Return a bar that is erased when it closes, and is hidden unless `verbose` is true."""
    from tqdm import tqdm  # `skconv --help` imports this module

    return tqdm(desc=task, total=total, unit=unit, leave=False, disable=not verbose)
