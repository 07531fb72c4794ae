"""The console: server-rendered pages without JavaScript. Its queries are in `services`."""
