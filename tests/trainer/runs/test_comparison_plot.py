import pytest
from matplotlib.colors import to_hex

from trainer.runs.comparison import Result
from trainer.runs.comparison_plot import figure_of


def sweep(rates, decays):
    """The lowest rate and the highest decay are best. Raw does not depend on the decay."""
    for rate in rates:
        for decay in decays:
            for weights, loss in (("raw", 2 + rate), (f"ema-{decay}", 2 + rate - decay)):
                settings = f"optimizer.lr={rate} ema.decay={decay} task.root=$a_$"
                curve = {step: [loss + 1 / step - 0.1, loss + 1 / step + 0.1] for step in (1, 2)}
                nominal = None if weights == "raw" else decay
                row = (settings, weights, nominal, "loss", "min", 2, True, 2, loss + 0.5)
                yield Result(*row, None, None, None, curve=curve)


def test_a_colour_is_one_curve_in_both_panels():
    left, right = figure_of([list(sweep([0.1, 0.2], [0.5, 0.9, 0.99]))]).axes
    last = {to_hex(line.get_color()): line.get_ydata()[-1] for line in left.lines}
    assert len(last) == len(left.lines) == len(left.collections) == 8
    coloured = [line for line in right.lines if to_hex(line.get_color()) != to_hex("0.75")]
    assert {to_hex(c.get_color()): c.get_ydata()[0] for c in coloured} == pytest.approx(last)
    raws = [line.get_label() for line in left.lines if line.get_linestyle() == "--"]
    assert [label.split()[:2] for label in raws] == [
        ["raw", f"optimizer.lr={r}"] for r in (0.1, 0.2)
    ]
    assert not any("decay" in label for label in raws)
    band = left.collections[0].get_paths()[0].vertices
    assert band[band[:, 0] == 2, 1].max() - band[band[:, 0] == 2, 1].min() == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("rates", "decays", "count"),
    [(300, 1, "8 of 600"), (1, 300, "9 of 301"), (20, 15, "12 of 320")],
)
def test_of_many_settings_it_shows_the_best_and_a_count(rates, decays, count):
    results = list(sweep([n / 100 for n in range(rates)], [n / 400 for n in range(1, decays + 1)]))
    figure = figure_of([results])
    figure.draw_without_rendering()
    legend = figure.axes[1].get_legend()
    assert legend.get_title().get_text() == f"the best {count} curves"
    best = f"ema-{decays / 400} optimizer.lr=0.0 "
    assert any(text.get_text().startswith(best) for text in legend.texts)
    box = legend.get_window_extent()
    assert box.x0 >= figure.axes[1].bbox.x1 and box.y0 >= 0 and box.x1 <= figure.bbox.x1
