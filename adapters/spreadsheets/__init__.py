"""Reads invoice requests from CSV and xlsx files, and writes the template and the error report.

Every function takes and returns bytes or plain values, so that a command and a server can both call it.
"""
