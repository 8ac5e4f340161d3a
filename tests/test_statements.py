"""Each check of the paper's mathematics fails when the code that it checks is wrong."""

from pkgutil import resolve_name

import pytest
import torch

from rst_nb.paper import statements


def times(factor):
    return lambda result: factor * result


def one_row_stretched(vertices):
    return torch.cat([1.5 * vertices[:1], vertices[1:]])


def into_the_null_space(code):
    return torch.cat([code[:, :-1], code[:, :1]], 1)


FAULTS = [
    (statements.simplex, "rst_nb.witness.simplex_vertices", one_row_stretched),
    (statements.constant_baseline, "rst_nb.paper.statements.information", times(1.01)),
    (statements.certificate, "rst_nb.certificate.information", times(1.01)),
    (statements.certificate, "rst_nb.certificate.information", times(0.99)),
    (statements.escape_force, "rst_nb.witness.Witness.force", times(1.05)),
    (statements.dominance, "rst_nb.witness.Witness.force", times(1.05)),
    (statements.dominance, "rst_nb.witness.Witness.force", times(0.95)),
    (statements.dominance, "rst_nb.paper.statements.alignment_loss", times(1.05)),
    (statements.joint_statistic, "rst_nb.training.core.ViewSpec.read", times(1.05)),
    (statements.joint_statistic, "rst_nb.paper.statements.kl_by_dimension", times(1.05)),
    (statements.as_mixture, "rst_nb.witness.Witness.logits", times(1.05)),
    (statements.inverse, "rst_nb.witness.log_odds", times(1.05)),
    (statements.latent_energy, "rst_nb.path.energy", times(1.05)),
    (statements.fibre, "rst_nb.witness.Witness.analytic_code", into_the_null_space),
    (statements.energy_comparison, "rst_nb.path.energy", times(1.05)),
    (statements.scaled_path, "rst_nb.witness.log_odds", times(1.05)),
    (statements.three_points, "rst_nb.witness.log_odds", times(1.05)),
    (statements.tube, "rst_nb.paper.statements.path_residual", times(0.01)),
    (statements.distance_bound, "rst_nb.witness.log_odds", times(1.5)),
    (statements.merging, "rst_nb.views.alignment_loss", times(1.05)),
]


@pytest.mark.parametrize(("statement", "target", "spoil"), FAULTS)
def test_a_fault_in_the_library_breaks_the_statement(statement, target, spoil, monkeypatch):
    assert statement(statements.make_case(5, 2, 5.0, 0))
    right = resolve_name(target)
    monkeypatch.setattr(target, lambda *args, **options: spoil(right(*args, **options)))
    assert not statement(statements.make_case(5, 2, 5.0, 0))


def test_every_statement_has_a_fault():
    assert {statement for statement, *_ in FAULTS} == set(statements.UNIVERSAL)
