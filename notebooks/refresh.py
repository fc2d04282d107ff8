"""Run the notebooks, and store their outputs in them."""

import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

for path in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        nbclient.execute(notebook, cwd=folder, record_timing=False)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            # Progress bars and warnings hold times and paths that belong to one machine.
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    nbformat.write(notebook, path)
