"""The engine for D-SGD on linear models."""

from eigengossip.core.arrays import Array, aligned_zeros
from eigengossip.gossip.mixing import Mixing
from eigengossip.problems.linear.problem import LinearTask
from eigengossip.problems.metrics import Metrics
from eigengossip.simulation.engines.launcher import Launcher
from eigengossip.simulation.engines.program import Program, compile_mixing
from eigengossip.simulation.recipe import Recipe


class FusedEngine:
    """D-SGD on a linear model, to the same trajectory as `StepwiseEngine` but for rounding."""

    name = "fused"

    def __init__(self, task: LinearTask, recipe: Recipe, threads: int = 1) -> None:
        self._task, self._recipe, self._launcher = task, recipe, Launcher(task, recipe, threads)
        design, outputs = task.train, task.problem.shape[0]
        self._tiles = aligned_zeros((design.tiles, task.n, outputs * design.strip), design.dtype)
        self._programs: dict[Mixing, Program] = {}
        self._round, self._model_bytes = 0, float(outputs * design.features * design.dtype.itemsize)

    def advance(self, rounds: int) -> float:
        """Run some more rounds."""
        recipe, start, stop = self._recipe, self._round, self._round + rounds
        while (t := self._round) < stop:
            self._round = min(stop, t + self._launcher.most_rounds)
            mixings = list(map(recipe.traffic.mixing, range(t, self._round)))
            if recipe.gossip.period is None:
                self._programs.clear()
            self._programs |= {
                it: compile_mixing(it) for it in set(mixings) - self._programs.keys()
            }
            examples = self._task.minibatches(t, self._round + 1)
            programs = [self._programs[mixing] for mixing in mixings]
            steps = recipe.step_sizes(t, self._round)
            decays = 1 - steps * (self._task.problem.l2 + recipe.weight_decay)
            self._launcher.run(examples, programs, self._tiles, -steps, decays)
        # One model travels in the last round of each gap, as `Recipe.counts` has it.
        gap = recipe.traffic.gap if recipe.rounds >= recipe.gossip.local_steps else 1
        return (stop // gap - start // gap) * self._model_bytes

    def parameters(self) -> Array:
        """Return a copy of the parameters, in the shape ``(n, d)``."""
        return self._task.train.untiled(self._tiles).copy()

    def evaluate(self) -> Metrics:
        """Measure the parameters."""
        return self._task.evaluate_tiles(self._tiles)

    def state(self) -> dict[str, Array]:
        """Return the parameters, and their outputs on the next minibatch."""
        return {"x": self.parameters(), "parts": self._launcher.parts}

    def restore(self, state: dict[str, Array], rounds: int) -> None:
        """Take up a saved state."""
        self._tiles, self._round = self._task.train.tiled(state["x"]), rounds
        self._launcher.parts[:] = state["parts"]
