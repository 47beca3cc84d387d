"""The constants of the `direct` kernels' cost models."""

import tomllib
from pathlib import Path

COSTS_FILE = Path(__file__).with_name("costs.toml")
COSTS: dict[str, float] = tomllib.loads(COSTS_FILE.read_text())
