from docgen.pages import REFERENCE_DIRECTORY, render_pages

REFERENCE_DIRECTORY.mkdir(exist_ok=True)
for file_name, text in render_pages().items():
    (REFERENCE_DIRECTORY / file_name).write_text(text, encoding="utf-8", newline="\n")
