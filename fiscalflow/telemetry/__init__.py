"""Log formats and metric exporters."""
