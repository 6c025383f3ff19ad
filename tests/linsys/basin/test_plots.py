import dataclasses
import io

import numpy as np
import pytest
from matplotlib import rcParams
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from linsys_hf import plots
from linsys_hf._shared.errors import UserError
from linsys_hf.basin import Field, Settings
from tests.linsys.support import DATA


def build_field(answers, settle):
    all_false = np.zeros(answers.shape, bool)
    settings = Settings(res=len(answers), model="made up")
    return Field(settings, answers[..., None], settle[..., None], ~all_false, settle + 8, all_false)


def test_figure_has_a_log_scale_masks_capped_pixels_and_escapes_the_model_name():
    field = Field.load(DATA / "field_v1.npz")
    field.settle_by_unknown[2, 7] = field.settings.loops - 1
    field = dataclasses.replace(field, settings=dataclasses.replace(field.settings, model=r"run $\nonsense$"))
    figure = plots.plot_field(field)
    figure.draw_without_rendering()
    settle, answers = (panel.images[0] for panel in figure.axes[:2])
    assert isinstance(settle.norm, LogNorm)
    assert np.array_equal(settle.get_array().mask, field.capped.T)
    assert np.array_equal(answers.get_array() == 0, field.correct.T)
    assert r"run $\nonsense$" in figure.get_suptitle()


def test_titles_report_a_smooth_edge_and_undefined_noise():
    across = np.add.outer(np.linspace(-1, 1, 96), np.linspace(-0.3, 0.31, 96))
    edge = plots.plot_field(build_field(across > 0, (-8 * np.log(abs(across) / 2)).astype(int)))
    assert all("α 1.0" in panel.get_title() and " to " in panel.get_title() for panel in edge.axes[:2])
    noise = np.random.default_rng(0).integers(0, 20, (96, 96))
    assert all(
        "undefined: saturated" in panel.get_title() for panel in plots.plot_field(build_field(noise, noise)).axes[:2]
    )


def test_plots_use_the_callers_axes_and_colormap():
    field, figure = Field.load(DATA / "field_v2.npz"), Figure()
    one, *others = figure.subplots(1, 6)
    assert plots.plot_field(field, ax=one, cmap="magma") is figure
    plots.plot_series([field, field], ["a", "b"], ax=others[:2], cmap="cividis")
    plots.plot_answers(field, ax=others[2], cmap="Set2")
    plots.plot_lyapunov(field, np.ones((9, 9)), ax=others[3], cmap="bone")
    assert [panel.images[0].cmap.name for panel in (one, others[1], others[3])] == ["magma", "cividis", "bone"]
    assert np.array_equal(~one.images[1].get_array().mask, field.diverged.T)
    assert "diverged (1.23%)" in [text.get_text() for text in others[2].get_legend().texts]
    assert figure.get_suptitle() == ""
    with pytest.raises(UserError, match="2 panels"):
        plots.plot_series([field, field], ["a", "b"], ax=one)


def test_pdf_has_truetype_fonts_without_changing_global_settings():
    before, file = rcParams["pdf.fonttype"], io.BytesIO()
    plots.plot_settle(Field.load(DATA / "field_v2.npz")).savefig(file, format="pdf")
    assert b"/FontFile2" in file.getvalue()
    assert b"/Type3" not in file.getvalue()
    assert rcParams["pdf.fonttype"] == before
