"""Writes one family's files and configs into the current folder, and prints what each must give."""

import importlib
import json
import sys

import numpy as np

family = importlib.import_module(f"files.{sys.argv[1]}")
print(json.dumps(list(family.cases(np.random.default_rng(0)))))
