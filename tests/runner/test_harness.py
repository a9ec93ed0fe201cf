from contextlib import ExitStack

from moebench.sides import versions


def test_a_changed_table_gives_a_new_copy_of_the_harness(tmp_path, monkeypatch):
    table = tmp_path / "moebench" / "kernels" / "tuned" / "layer.json"
    table.parent.mkdir(parents=True)
    monkeypatch.setattr(versions, "HARNESS", tmp_path / "moebench")
    for text in ("{}", '{"1": null}'):
        table.write_text(text)
        with ExitStack() as exit_stack:
            assert (versions._frozen_harness(exit_stack) / "kernels" / "tuned" / "layer.json").read_text() == text
