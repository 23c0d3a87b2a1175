"""Which engine runs a task in PyTorch."""

from eigengossip.simulation.recipe import Recipe
from eigengossip.torch.engine import graphs
from eigengossip.torch.engine.replaying import ReplayingEngine
from eigengossip.torch.engine.stacked import TorchEngine
from eigengossip.torch.engine.task import TorchTask

_KERNEL_NUMBERS = 2**25  # in all rounds of a run, below which Numba costs more than it saves


class SimulatedTask(TorchTask):
    """A task that the simulator can run."""

    def engine(self, recipe: Recipe, threads: int) -> TorchEngine:
        """Return an engine at round 0."""
        if self.compile or graphs.recorder(self.device):
            return ReplayingEngine(self, recipe, threads)
        numbers = recipe.rounds * recipe.gossip.n * self.layout.width
        if self.device.type != "cpu" or numbers < _KERNEL_NUMBERS:
            return TorchEngine(self, recipe, threads)

        from eigengossip.torch.engine.kernel import KernelEngine

        return KernelEngine(self, recipe, threads)
