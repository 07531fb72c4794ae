"""Queries and actions that the API, the CLI and the console share, on either store.

`overview`, `action_items` and `search` read projections, at a cost independent of the history's size.
`actions` commits events and never runs a step. `maintenance` scans the whole store in constant memory.
"""
