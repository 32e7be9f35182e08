"""Performs what the core decided, on anyio.

`coordinator` and `session` are the public API. They hand changes to a session's `live` object, which
decides, commits through `storage` and then starts `jobs`. `engine` holds what the sessions share, and
`host` is everything that the simulator replaces.
"""
