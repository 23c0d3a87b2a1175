"""Which engine trains a problem, and how much memory that takes."""

from eigengossip.problems.linear import LinearProblem, LinearTask
from eigengossip.problems.task import ArrayTask, Problem, Task
from eigengossip.simulation.engines.base import BringsEngine, Engine
from eigengossip.simulation.engines.stepwise import StepwiseEngine
from eigengossip.simulation.recipe import Recipe

_THREADED_NUMBERS = 2**18  # In a smaller round, threads spend their time waiting for each other.
_COPIES = 12  # of the parameters, in an algorithm's state and temporaries


def start_engine(problem: Problem, recipe: Recipe, threads: int) -> tuple[Task, Engine]:
    """Deal a problem to the nodes, and return it with the quickest engine that trains it."""
    n, batch_size = recipe.gossip.n, recipe.batch_size
    task = problem.task(n, recipe.seed, batch_size, recipe.dtype)
    if isinstance(task, BringsEngine):
        return task, task.engine(recipe, threads)
    if not (recipe.parts.is_dsgd and isinstance(task, LinearTask)):
        assert isinstance(task, ArrayTask)
        return task, StepwiseEngine(task, recipe)

    from eigengossip.simulation.engines.fused import FusedEngine

    work = problem.footprint(n, batch_size)[0] * batch_size
    return task, FusedEngine(task, recipe, threads if work > _THREADED_NUMBERS else 1)


def peak_memory(problem: Problem, recipe: Recipe) -> int:
    """Return about how many bytes a run holds at its peak, beside the shared data."""
    parameters, minibatches = problem.footprint(recipe.gossip.n, recipe.batch_size)
    fused = recipe.parts.is_dsgd and isinstance(problem, LinearProblem)
    copies = 3 if fused else _COPIES + recipe.parts.codec_copies(recipe.gossip)
    return recipe.dtype.itemsize * (copies * parameters + 2 * minibatches)
