import json
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parent.parent / "notebooks"
RESULTS = FOLDER.parent / "results"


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


@pytest.fixture
def figure_of(monkeypatch):
    """The first figure of a notebook whose reader has changed the path."""

    def run(name, example, own):
        names = {}
        for cell in nbformat.read(FOLDER / f"{name}.ipynb", as_version=4).cells:
            if cell.cell_type == "code" and "figure" not in names:
                exec(cell.source.replace(f"../results/{example}", str(own)), names)
        return names["figure"]

    monkeypatch.setattr(plt, "show", lambda: None)
    yield run
    plt.close("all")


@pytest.mark.slow
def test_a_history_without_changes_keeps_ttft_and_tpot_apart(figure_of):
    figure = figure_of("history-and-details", "cpu-history", RESULTS / "h100-speculation")
    plain = [axis for axis in figure.axes if axis.get_title().startswith("plain") and "bf16" in axis.get_title()]
    assert [axis.get_ylabel().split()[0] for axis in plain] == ["ttft_ms", "tpot_ms"]
    assert {len(line.get_ydata()) for axis in figure.axes for line in axis.lines} == {1}


def test_formats_are_drawn_without_vllm(figure_of, tmp_path):
    shutil.copy(RESULTS / "h200-versus-vllm/run.json", tmp_path)
    records = (RESULTS / "h200-versus-vllm/records.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "records.jsonl").write_text("".join(line for line in records if "vllm" not in json.loads(line)["case"]))
    _, labels = figure_of("which-format", "h200-versus-vllm", tmp_path).axes[0].get_legend_handles_labels()
    assert labels == ["fp8-block, triton", "int4-g128, triton"]


def test_noise_is_drawn_for_one_format(figure_of):
    _, labels = (
        figure_of("smallest-change", "h200-identical", RESULTS / "h200-tuned-qwen").axes[0].get_legend_handles_labels()
    )
    assert labels == ["bf16", "the 1% margin"]
