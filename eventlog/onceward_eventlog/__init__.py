"""The event log: what can happen (`events`), its stored form (`codec`), and the SQLite file.

Everything here is synchronous. `database.prepare` opens a file, a `writer.Writer` appends to it and a
`reader.Reader` reads it.
"""
