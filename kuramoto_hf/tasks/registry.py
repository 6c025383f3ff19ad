"""Task discovery. Every module of this package is imported, so adding a task requires no other edit."""

import importlib
import pkgutil
from pathlib import Path

from kuramoto_hf.tasks.base import REGISTERED_TASKS

for _module in pkgutil.iter_modules([str(Path(__file__).parent)]):
    importlib.import_module(f"{__package__}.{_module.name}")

TASKS = sorted(REGISTERED_TASKS, key=lambda task: -task.priority)
ROLES = {name: spec for task in reversed(TASKS) for name, spec in task.roles.items()}
