"""Text and rows that a careless renderer would trip over."""

from dataclasses import replace

from report.documents import broken, compared, comparison_of, launches, measured, run_of, unmeasured

from moebench.results.records import SideRecord

TEXT = (
    "a|b \\| `c` ``` <script>x</script> </details> @octocat #12 GH-3 [l](http://example.com) www.example.com "
    "**b** _i_ ~~s~~ $\\frac{$ :tada: &amp; [bold]r[/nope] \x1b[31mred\x1b]0;t\x07 \u202e\ud800\x00 模型\n# h\n```\nend"
)


def full_of(text, is_comparison):
    """A document with the text wherever text can go."""
    side = SideRecord.model_construct(name="pr", ref=text, settings={text: text}, env={text: text}, notes=[text])
    fields = {"headline": text, "warnings": [text], "notes": [text], "command": text, "sides": [side]}
    launch = [launches(1.0)[0] | {"name": text}]
    if is_comparison:
        rows = [compared(0.05, model=text, format=text, tokens=tokens) for tokens in (1, 8)]
        rows.append(broken(text, model=text, format=text, tokens=32) | {"log": text})
        extra = {"differences": [text], "pr_launches": launch, "also": {text: {"status": "wrong", "reason": text}}}
    else:
        rows = [measured(model=text, backend=backend, tokens=tokens) for tokens in (1, 8) for backend in (text, "b")]
        rows.append(unmeasured("crashed", text, model=text, tokens=32) | {"log": text, "phase": text})
        extra = {"kernel": text, "tuned_file": text, "declared": text, "launches": launch}
    document = (comparison_of if is_comparison else run_of)([row | extra | {"notes": [text]} for row in rows])
    return replace(document, scenarios={text: text}, **fields)
