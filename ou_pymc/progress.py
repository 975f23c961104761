"""Progress bars that are hidden for short tasks and in non-interactive output."""

import sys
from typing import Any

from tqdm import tqdm


class ProgressBar(tqdm):
    monitor_interval = 0  # No monitor thread: it would outlive the bar.
    n: float

    def update(self, n: Any = 1) -> Any:
        """Start the timer at the first update, to exclude compilation time."""
        if self.disable or self.n:
            return super().update(n)
        self.n = self.last_print_n = self.initial = n
        self.start_t = self.last_print_t = self._time()  # type: ignore[attr-defined]
        return None


def create_progress_bar(label: str, total: int, show: bool, unit: str = "draws") -> tqdm:
    is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return ProgressBar(
        desc=label, total=total, disable=not (show and is_interactive), unit=f" {unit}", delay=0.25, leave=False
    )
