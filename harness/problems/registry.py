"""The problem classes by name. Code outside this package looks up `PROBLEMS[plugin.problem]`."""

from typing import Any

from harness.config.suite import ProblemName
from harness.problems.base import BenchmarkProblem
from harness.problems.density.problem import DensityProblem
from harness.problems.pose.problem import PoseProblem

PROBLEMS: dict[ProblemName, type[BenchmarkProblem[Any]]] = {
    "density": DensityProblem,
    "pose": PoseProblem,
}
