"""Rewrites docs/keys.md from the schema. A test fails when the page is out of date."""

from pathlib import Path

from sft.cli import key_groups

PAGE = Path(__file__).parent.parent / "docs" / "keys.md"
OPENING = """# Keys

Give keys as `key=value`, in a YAML file before them, or as keyword arguments to `sft.finetune`. The command line
overrides the file. `scripts/write_key_reference.py` writes this page from `sft/config/schema.py`.
"""


def page() -> str:
    lines = [OPENING]
    for title, keys in key_groups().items():
        lines += [f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, default, meaning in keys:
            cells = (f"`{key}`", default and f"`{default}`", meaning.replace("|", r"\|"))
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
