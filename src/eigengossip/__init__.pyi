from . import design
from .algorithms.base import Algorithm
from .algorithms.layout import Layout, Parameter
from .algorithms.parts.codecs import Codec
from .algorithms.parts.names import codec
from .algorithms.parts.optimizers import Optimizer
from .algorithms.parts.outer import OuterStep
from .algorithms.presets import algorithm
from .algorithms.round import Round
from .experiments.settings import load_experiment
from .gossip.building.build import topology
from .gossip.core import Gossip
from .gossip.formats.writer import save_topology
from .gossip.same_gap import same_gap
from .planning.candidate import Candidate
from .planning.outages import Outage
from .planning.planner import plan
from .planning.result import Plan
from .problems.constants import Constants, measure_constants, sample_gradients
from .problems.data.dataset import Dataset
from .problems.data.load import load_data
from .problems.linear import logistic, ridge
from .problems.metrics import Curve, Metrics
from .problems.objective import objective
from .problems.partitions import partition
from .problems.quadratic import quadratic
from .problems.task import Problem
from .report.curves import plot_curves
from .report.designs import plot_design
from .report.finals import plot_final
from .report.page import save_plan
from .report.spectrum import plot_spectrum
from .report.tables import Table, tabulate
from .runtime.status.inquiry import status
from .runtime.status.job import JobStatus
from .simulation.forecasts import forecast_sweep
from .simulation.results import Run, Summary
from .simulation.storage.store import load_sweep
from .simulation.sweep import Sweep
from .simulation.sweeps.simulate import Interrupted, simulate
from .simulation.tuning import Difference
from .spectral.estimate import Estimate
from .theory.analysis import Analysis, analyze, eigenvalues
from .theory.bounds.guarantees import Bounds, Guarantee, bounds
from .theory.bounds.rates import Rate
from .theory.forecasting.forecasts import Forecast, forecast
from .theory.loss.model import loss_gap
from .theory.measures import effective_neighbours, neglia_alpha, tracking_noise_gain
from .timing.links import Links, Site, read_links
from .timing.rounds import seconds_per_round
from .version import __version__

__all__ = [
    "Algorithm",
    "Analysis",
    "Bounds",
    "Candidate",
    "Codec",
    "Constants",
    "Curve",
    "Dataset",
    "Difference",
    "Estimate",
    "Forecast",
    "Gossip",
    "Guarantee",
    "Interrupted",
    "JobStatus",
    "Layout",
    "Links",
    "Metrics",
    "Optimizer",
    "Outage",
    "OuterStep",
    "Parameter",
    "Plan",
    "Problem",
    "Rate",
    "Round",
    "Run",
    "Site",
    "Summary",
    "Sweep",
    "Table",
    "__version__",
    "algorithm",
    "analyze",
    "bounds",
    "codec",
    "design",
    "effective_neighbours",
    "eigenvalues",
    "forecast",
    "forecast_sweep",
    "load_data",
    "load_experiment",
    "load_sweep",
    "logistic",
    "loss_gap",
    "measure_constants",
    "neglia_alpha",
    "objective",
    "partition",
    "plan",
    "plot_curves",
    "plot_design",
    "plot_final",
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
    "status",
    "tabulate",
    "topology",
    "tracking_noise_gain",
]
