"""Open the walkthrough in JupyterLab. Any arguments, such as `--port=9000`, go to JupyterLab."""

import sys
from pathlib import Path
from typing import Any

from jupyterlab.labapp import LabApp
from nbdev.clean import clean_nb

ROOT = Path(__file__).parent.parent
OPTIONS = [
    # Pages link to the records, which lie beside `nbs/`.
    f"--ServerApp.root_dir={ROOT}",
    "--LabApp.default_url=/lab/tree/nbs/walkthrough.ipynb",
    # These open a Markdown page rendered, and not as its source.
    f"--LabApp.app_settings_dir={ROOT / 'tools/lab_settings'}",
    "--ContentsManager.pre_save_hook=tools.lab.clean",
    # Root is the usual user in a container. The server still asks for its token, on localhost.
    "--ServerApp.allow_root=True",
]


def clean(model: dict[str, Any], **_: Any) -> None:
    """Strip what `make export` strips, or the autosave would change a notebook that was only read.

    `trusted` is never written. The server reads it to sign a notebook whose cells you ran.
    """
    if model["type"] == "notebook":
        clean_nb(model["content"], allowed_cell_metadata_keys=["tags", "trusted"])


if __name__ == "__main__":
    LabApp.launch_instance([*OPTIONS, *sys.argv[1:]])
