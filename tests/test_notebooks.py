from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parent.parent / "notebooks"


def shown(cells):
    """Each output's text and whether it is a picture, whose bytes depend on the fonts."""
    outputs = [output for cell in cells for output in cell.get("outputs", []) if output.get("name") != "stderr"]
    return [(out.get("text") or out.data["text/plain"], "image/png" in out.get("data", {})) for out in outputs]


def test_the_notebooks_run_and_show_what_is_committed():
    """In one kernel, which takes longer to start than a notebook to run."""
    cells = []
    for file in sorted(FOLDER.glob("*.ipynb")):
        cells += [nbformat.v4.new_code_cell("%reset -f"), *nbformat.read(file, as_version=4).cells]
    for number, cell in enumerate(cells):
        cell.id = str(number)
    committed, notebook = shown(cells), nbformat.v4.new_notebook(cells=cells)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": FOLDER}}).execute()
    assert shown(notebook.cells) == committed
    assert sum(is_picture for _, is_picture in committed) >= 2
