"""The examples' data, without the two seconds that each rank would take to import scikit-learn."""

import os
from importlib.metadata import distribution

LOADER = """
import numpy as np

def load_digits(return_X_y):
    table = np.loadtxt({file!r}, delimiter=",")
    return table[:, :-1], table[:, -1].astype(int)
"""


def quick_loader(folder):
    """Variables under which `sklearn.datasets` is only a reader of the real one's file."""
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    (package := folder / "quick/sklearn").mkdir(parents=True, exist_ok=True)
    (package / "__init__.py").touch()
    (package / "datasets.py").write_text(LOADER.format(file=str(file)))
    paths = [str(package.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}
