"""Which engine runs a task in PyTorch."""

from eigengossip.simulation.recipe import Recipe
from eigengossip.torch.engine import graphs
from eigengossip.torch.engine.replaying import ReplayingEngine
from eigengossip.torch.engine.stacked import TorchEngine
from eigengossip.torch.engine.task import TorchTask


class SimulatedTask(TorchTask):
    """A task that the simulator can run."""

    def engine(self, recipe: Recipe, threads: int) -> TorchEngine:
        """Return an engine at round 0."""
        replays = self.compile or graphs.recorder(self.device)
        return (ReplayingEngine if replays else TorchEngine)(self, recipe, threads)
