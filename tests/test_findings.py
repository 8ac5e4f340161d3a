"""What the quick profile writes, and the findings that must hold at any size."""

import nbformat
import pytest

from rst_nb.paper.tables import paper_results
from rst_nb.reproduce import SECTIONS


def mean(tables, table, method, split="train", metric="margin"):
    rows = tables.query(
        "table == @table and method == @method and split == @split and metric == @metric"
    )
    return rows["mean"].item()


def test_every_figure_of_the_paper_has_a_computed_row(tables):
    paper, keys = paper_results(), ["table", "method", "metric"]
    assert list(tables.columns) == [*paper.columns, "split", "profile"]
    assert set(paper[keys].itertuples(index=False)) <= set(tables[keys].itertuples(index=False))
    assert tables["mean"].notna().all() and set(tables["profile"]) == {"quick"}
    assert not tables.duplicated([*keys, "dataset", "split"]).any()
    assert set(tables.query("table == 'table_8'")["seeds"]) == {2}


@pytest.mark.parametrize("section", SECTIONS)
def test_each_section_is_executed_and_draws(quick, section):
    drawn = list(quick.glob(f"figures/{section}_*.png"))
    assert drawn and all(path.with_suffix(".pdf").exists() for path in drawn)
    assert list(quick.glob(f"latex/{section}_*.tex")) or section == "theory_checks"
    cells = nbformat.read(quick / "notebooks" / f"{section}.ipynb", 4).cells
    assert {cell.metadata.papermill.status for cell in cells} == {"completed"}


@pytest.mark.parametrize("split", ["train", "test"])
def test_rst_passes_and_the_plain_vae_does_not(tables, split):
    assert mean(tables, "table_8", "vae", split) < 0
    for method in ("rst", "rst_prefit", "rst_alpha_prefit", "rst_alpha_logit_prefit"):
        assert mean(tables, "table_8", method, split) > 0.5


@pytest.mark.parametrize("split", ["train", "test"])
def test_margins_fall_as_the_teacher_degrades(tables, split):
    half, quarter = (mean(tables, "table_11", f"rst_degraded_rho_0_{r}", split) for r in (5, 75))
    assert mean(tables, "table_8", "rst", split) > half > quarter > 0


def test_an_unrelated_teacher_fails_held_out(tables):
    for method in ("rst_shuffled", "rst_random_dirichlet"):
        assert mean(tables, "table_11", method, "test") < 0
    for method in ("shuffled_teacher", "random_label_teacher"):
        assert mean(tables, "appendix_a", method, "test") < 0
    assert mean(tables, "appendix_a", "aligned_teacher", "test") > 0.3


@pytest.mark.parametrize("table", ["table_8", "table_10"])
def test_the_nullspace_route_keeps_its_analytic_margin(tables, table):
    assert mean(tables, table, "rst_nullspace_route") == pytest.approx(0.1, abs=1e-5)
    assert mean(tables, table, "rst_nullspace_route", metric="path_residual") < 1e-9


def test_live_codes_escape_and_a_dead_network_does_not(tables):
    assert mean(tables, "table_7", "escape") > 0.5 < mean(tables, "table_7", "escape_free_codes")
    assert mean(tables, "table_7", "escape_dead_network", metric="margin_max") <= 0
    assert mean(tables, "table_7", "escape_free_codes", "test") <= 0


def test_both_blocks_hold_their_views(tables):
    for metric in ("margin_object", "margin_speed"):
        assert mean(tables, "table_6", "vae", "test", metric) < 0
        assert mean(tables, "table_6", "block_rst", "test", metric) > 0


def test_the_variance_toy_runs_from_zero_to_the_information(tables):
    collapsed, weak, noisy, analytic = (
        mean(tables, "section_7_7", f"log_variance_{case}")
        for case in ("collapsed", "weak", "noisy_analytic", "analytic")
    )
    assert abs(collapsed) < 1e-9 < weak < noisy < analytic
    assert analytic == pytest.approx(mean(tables, "table_1", "teacher", metric="information"))


def test_the_swap_loss_makes_the_decoder_follow_the_donor(tables):
    plain, trained, host = (
        mean(tables, "decoder_route", method, "test", metric)
        for method, metric in [
            ("rst", "swap_donor"),
            ("rst_cross_swap", "swap_donor"),
            ("rst_cross_swap", "swap_host"),
        ]
    )
    assert trained < plain / 2 and trained < host / 2


def test_the_constraints_hold_the_margin_near_its_target(tables):
    for method in ("rst_hinge", "rst_lagrange"):
        assert mean(tables, "margin_constraints", method) == pytest.approx(1, abs=0.2)


def test_rst_passes_its_certificate_on_a_collapsed_model_and_the_guard_revives_it(tables):
    assert mean(tables, "image_remedies", "rst", "test") > 0
    assert mean(tables, "image_remedies", "rst", "test", "kl") < 0.1
    assert mean(tables, "image_remedies", "guard_0.5", "test", "teacher_z") > 0.2


def test_batch_normalised_means_keep_their_floor(tables):
    assert mean(tables, "image_remedies", "bn_vae_2", "test", "kl") > 1.8


def test_the_information_guard_revives_a_collapsed_model(tables):
    assert mean(tables, "image_remedies", "vae", "test", "kl") < 0.1
    assert mean(tables, "image_remedies", "information_guard_2", "test", "information") > 1
