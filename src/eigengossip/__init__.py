"""Compare, design and plan gossip by its whole spectrum, and simulate training on it."""

from eigengossip import design
from eigengossip.algorithms.base import Algorithm, Round
from eigengossip.experiments import load_experiment
from eigengossip.gossip.build import topology
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.formats.writer import save_topology
from eigengossip.gossip.same_gap import same_gap
from eigengossip.planning.links import Links, read_links
from eigengossip.planning.planner import plan
from eigengossip.planning.result import Candidate, Plan
from eigengossip.planning.timing import seconds_per_round
from eigengossip.problems.constants import Constants, measure_constants, sample_gradients
from eigengossip.problems.data.dataset import Dataset
from eigengossip.problems.data.load import load_data
from eigengossip.problems.linear import logistic, ridge
from eigengossip.problems.metrics import Curve, Metrics
from eigengossip.problems.quadratic import quadratic
from eigengossip.problems.task import Problem
from eigengossip.report.curves import plot_curves
from eigengossip.report.designs import plot_design
from eigengossip.report.page import save_plan
from eigengossip.report.spectrum import plot_spectrum
from eigengossip.simulation.foresight import forecast_sweep
from eigengossip.simulation.results import Run, Summary, Sweep
from eigengossip.simulation.store import load_sweep
from eigengossip.simulation.sweep import Interrupted, simulate
from eigengossip.spectral.estimate import Estimate
from eigengossip.theory.analysis import Analysis, analyze, eigenvalues
from eigengossip.theory.forecasts import Forecast, forecast
from eigengossip.theory.guarantees import Bounds, Guarantee, bounds
from eigengossip.theory.measures import effective_neighbours, neglia_alpha, tracking_noise_gain
from eigengossip.theory.rates import Rate
from eigengossip.version import __version__

__all__ = [
    "Algorithm",
    "Analysis",
    "Bounds",
    "Candidate",
    "Constants",
    "Curve",
    "Dataset",
    "Estimate",
    "Forecast",
    "Gossip",
    "Guarantee",
    "Interrupted",
    "Links",
    "Metrics",
    "Plan",
    "Problem",
    "Rate",
    "Round",
    "Run",
    "Summary",
    "Sweep",
    "__version__",
    "analyze",
    "bounds",
    "design",
    "effective_neighbours",
    "eigenvalues",
    "forecast",
    "forecast_sweep",
    "load_data",
    "load_experiment",
    "load_sweep",
    "logistic",
    "measure_constants",
    "neglia_alpha",
    "plan",
    "plot_curves",
    "plot_design",
    "plot_spectrum",
    "quadratic",
    "read_links",
    "ridge",
    "same_gap",
    "sample_gradients",
    "save_plan",
    "save_topology",
    "seconds_per_round",
    "simulate",
    "topology",
    "tracking_noise_gain",
]
