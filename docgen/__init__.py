"""Generates docs/reference/ from the help texts, field descriptions and docstrings in the code.

`make docs` writes the pages. The generator has only headings and links: every fact belongs beside the code
that it describes, and a missing description fails tests/test_reference.py.
"""
