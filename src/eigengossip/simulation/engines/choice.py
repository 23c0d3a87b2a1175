"""Which engine trains a problem, and how much memory that takes."""

from eigengossip.problems.linear.problem import LinearProblem, LinearTask
from eigengossip.problems.task import ArrayTask, Problem, Task
from eigengossip.simulation.engines.base import BringsEngine, Engine
from eigengossip.simulation.engines.stepwise import StepwiseEngine
from eigengossip.simulation.recipe import Recipe

_THREADED_NUMBERS = 2**18  # In a smaller round, threads spend their time waiting for each other.
_TRACED_NUMBERS = 2**25  # in all rounds of a run, below which compiling costs more than it saves
_TRACED_BATCH = 64  # above which NumPy's matrix products are as quick
_COPIES = 12  # of the parameters, in an algorithm's state and temporaries


def start_engine(problem: Problem, recipe: Recipe, threads: int) -> tuple[Task, Engine]:
    """Partition a problem among the nodes, and return it with its quickest engine."""
    n, batch_size = recipe.gossip.n, recipe.batch_size
    task = problem.task(n, recipe.seed, batch_size, recipe.dtype)
    if isinstance(task, BringsEngine):
        return task, task.engine(recipe, threads)
    assert isinstance(task, ArrayTask)
    if not isinstance(task, LinearTask):
        return task, StepwiseEngine(task, recipe)
    numbers = problem.footprint(n, batch_size)[0]
    threads = threads if numbers * batch_size > _THREADED_NUMBERS else 1
    if recipe.parts.is_dsgd:
        from eigengossip.simulation.engines.fused import FusedEngine

        return task, FusedEngine(task, recipe, threads)
    if recipe.faults or batch_size > _TRACED_BATCH or numbers * recipe.rounds < _TRACED_NUMBERS:
        return task, StepwiseEngine(task, recipe)

    from eigengossip.simulation.engines.traced.engine import TracedEngine

    return task, TracedEngine(task, recipe, threads)


def releases_gil(problem: Problem, recipe: Recipe) -> bool:
    """Return whether a run is mostly outside Python, so that two threads can each have one."""
    fused = recipe.parts.is_dsgd and isinstance(problem, LinearProblem) and recipe.gossip.period
    large = sum(problem.footprint(recipe.gossip.n, recipe.batch_size)) > _THREADED_NUMBERS
    return problem.side_by_side and bool(fused or large)


def peak_memory(problem: Problem, recipe: Recipe) -> int:
    """Return about how many bytes a run holds at its peak, beside the shared data."""
    parameters, minibatches = problem.footprint(recipe.gossip.n, recipe.batch_size)
    fused = recipe.parts.is_dsgd and isinstance(problem, LinearProblem)
    copies = 3 if fused else _COPIES + recipe.parts.codec_copies(recipe.gossip)
    return recipe.dtype.itemsize * (copies * parameters + 2 * minibatches)
