import click

from moebench.errors import InputError


@click.command("list", short_help="List scenarios, models, formats, backends and stored runs.")
def listing() -> None:
    """List shipped scenarios, presets, variants, formats, backends and stored runs."""
    from moebench.backends import BACKENDS
    from moebench.common import counted
    from moebench.formats.detect import SIZE_FIELDS
    from moebench.formats.facts import NAMES
    from moebench.formats.variants import VARIANTS
    from moebench.results import store
    from moebench.scenario.models import PRESET_VARIANTS, PRESETS
    from moebench.scenario.source import shipped_scenarios

    runs = {}
    for folder in store.stored_runs():
        try:
            header = store.read_header(folder)
            device = header.environment.device if header.environment else "no device"
            runs[str(folder)] = (
                f"{header.created[:10]}, {device}, {counted(len(header.cases), 'case')}: {header.shell_line}"
            )
        except InputError as error:
            runs[str(folder)] = str(error)
    presets = {name: ", ".join(map("{} {}".format, SIZE_FIELDS, sizes)) for name, sizes in PRESETS.items()}
    presets |= {name: f"{presets[name]}, {variant}" for name, variant in PRESET_VARIANTS.items()}
    variants = [f"{name}-NAME" for name, info in BACKENDS.items() if info.variants]
    backends = (*BACKENDS, *variants, "FILE.py:NAME", "MODULE:NAME")
    formatter = click.HelpFormatter(max_width=120)
    for title, entries in (("Scenarios", shipped_scenarios()), ("Models", presets), ("Stored runs", runs)):
        with formatter.section(title):
            formatter.write_dl(list(entries.items()) or [("none", "")])
    for title, names in (("Variants", (*VARIANTS, "FILE.py:NAME")), ("Formats", NAMES), ("Backends", backends)):
        with formatter.section(title):
            formatter.write_text(", ".join(names))
    click.echo(formatter.getvalue(), nl=False)
