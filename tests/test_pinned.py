"""Short seeded runs against the metrics that they gave at commit 04490e9.

Methods that are newer than that are pinned to their own first results.

They train in float32 on a stored teacher, since bfloat16 and a mixture's fit differ between
processors by more than a change of the code might.
"""

import json
from pathlib import Path

import pytest
from conftest import QUICK

from rst_nb.paper.sections.block_toy import VIEWS
from rst_nb.runs.jobs import Environment, execute
from rst_nb.teacher import Teacher
from rst_nb.training import ViewSpec
from rst_nb.training.methods import METHODS

HERE = Path(__file__).parent
TOPIC = (ViewSpec(source="topic"),)
UNPINNED = ("rst_uniform", "rst_degraded")  # One is refused, and one is rst_degraded_rho_0_5.
RUNS = {method: ("digits", method, {}) for method in METHODS if method not in UNPINNED} | {
    "block_rst": ("moving_shapes", "block_rst", {"views": VIEWS, "teacher": None, "rows": 200}),
    "lagging": ("digits", "lagging", {"steps": 2}),
    "vectors": ("synthetic_risk", "rst", {"rows": 400}),
    "sequences": ("sequences", "vae", {"views": TOPIC, "teacher": None, "rows": 200}),
}


def metrics(dataset, method, changes):
    small = {"rows": 400, "steps": 25, "curve_points": 1, "measurements": ()}
    (config,) = QUICK.runs([dataset], [method], 1, **small | changes)
    stored = next(HERE.glob(f"format_1/store/teachers/{dataset}-*"), None)
    teacher = Teacher.load(stored) if stored else None
    record = execute(config, teacher, Environment(device="cpu")).record
    kept = ("margin", "margin_sampled", "reconstruction", "kl", "path_residual")
    return {key: record.test[key] for key in kept}


@pytest.mark.parametrize("run", RUNS)
def test_a_short_run_gives_its_pinned_metrics(run, float32):
    pinned = json.loads((HERE / "pinned.json").read_text())
    # A bias under batch normalisation has no gradient but rounding, which Adam scales up.
    tolerance = 0.05 if run == "bn_vae" else 1e-4
    assert metrics(*RUNS[run]) == pytest.approx(pinned[run], rel=tolerance, abs=tolerance)
