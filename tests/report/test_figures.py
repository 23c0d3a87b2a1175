import numpy as np
import pytest
from numpy.testing import assert_allclose

import eigengossip as eg


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_the_spectrum_shows_eigenvalues_and_shares_that_make_up_the_gain():
    whole, shares = eg.plot_spectrum("ring:12").axes
    expected = np.sort(1 + 2 * np.cos(2 * np.pi * np.arange(12) / 12))[::-1] / 3
    terms = expected[1:] ** 2 / (1 - expected[1:] ** 2)
    assert_allclose(whole.lines[0].get_ydata(), expected, atol=1e-12)
    assert_allclose(shares.lines[0].get_ydata(), 100 * terms / terms.sum(), atol=1e-9)


def test_a_large_spectrum_is_thinned_and_keeps_its_ends():
    values = eg.plot_spectrum("ring:100000").axes[0].lines[0].get_ydata()
    assert len(values) < 2000
    assert values[[0, -1]] == pytest.approx([1, -1 / 3])


def test_gains_of_zero_and_infinity_are_drawn(tmp_path):
    figure = eg.plot_spectrum(["complete:5", "isolated:3", "ring:1"], tmp_path / "spectrum.svg")
    assert legend(figure) == ["complete:5 (Q = 0)", "isolated:3 (Q = ∞)", "ring:1 (Q = 0)"]


def test_curves_show_the_mean_over_seeds_at_the_best_step_size():
    sweep = eg.simulate("ring:8", rounds=100, step_size=[0.01, 0.5], seeds=3)
    best = [run.curve for run in sweep.runs if run.step_size == 0.5]
    panels = eg.plot_curves(sweep).axes
    for panel, metric, scale in zip(panels, eg.Metrics._fields, [1, 1, 1, 100], strict=True):
        mean = np.mean([getattr(curve, metric)[1:] for curve in best], axis=0)
        assert_allclose(panel.lines[0].get_ydata(), scale * mean)


def test_a_forecast_is_drawn_over_its_curve():
    settings = {"rounds": 100, "step_size": 0.1}
    forecast = eg.forecast("ring:8", eg.quadratic(), **settings)
    figure = eg.plot_curves(eg.simulate("ring:8", eg.quadratic(), **settings), forecasts=[forecast])
    assert figure.axes[2].lines[1].get_ydata()[-1] == forecast.consensus_error
    assert legend(figure)[-1] == "forecast"


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("PDF", b"%PDF")])
@pytest.mark.parametrize(("step_size", "ending"), [(0.1, "0.1)"), (1e9, "diverged)")])
def test_any_name_and_any_outcome_can_be_saved(tmp_path, suffix, start, step_size, ending):
    gossip = eg.topology("complete:4", name=r"_$\oops$")
    sweep = eg.simulate(gossip, eg.quadratic(), rounds=5, step_size=step_size)
    (label,) = legend(eg.plot_curves(sweep, tmp_path / f"curves.{suffix}"))
    assert label.startswith(gossip.name)
    assert label.endswith(ending)
    assert [path.read_bytes()[:4] for path in tmp_path.iterdir()] == [start]


@pytest.mark.parametrize(("count", "length"), [(4, 8), (9, 12), (24, 5), (2, 300)])
def test_the_legend_stays_inside_the_figure(count, length):
    figure = eg.plot_spectrum({f"{k}{'n' * length}": "ring:4" for k in range(count)})
    figure.draw_without_rendering()
    box = figure.legends[0].get_window_extent()
    assert 0 <= box.x0 < box.x1 <= figure.bbox.width
