"""The site's settings. `scripts/docs` builds it."""

import sys
from pathlib import Path

from yolo9000.cli.runtime import prepare_backend

prepare_backend()
sys.path.insert(0, str(Path(__file__).parent))

project = html_title = "yolo9000"
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
    "running_tutorials",
]
exclude_patterns = ["_build"]
html_theme = "furo"
html_show_copyright = html_show_sourcelink = False
myst_heading_anchors = 3

default_role = "literal"  # docstrings quote code as Markdown does
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True

nb_execution_mode = "force"
nb_execution_in_temp = nb_execution_raise_on_error = nb_execution_show_tb = True
nb_execution_timeout = 900
nb_output_stderr = "remove"
