"""The decisions. Nothing here does I/O, reads a clock, draws a random number or awaits.

In reading order:

    state       what is known of a session
    fold        state + event -> state, with the life cycle of a call as one table
    draft       a transaction being decided: events to commit, then work to start
    calls       admitting, gating, recovering and settling a call
    asking      model calls, their retries, and `compaction`
    steps       claiming a step and sealing it
    loop        the built-in loop, and `operations`, the same decisions in three parts
    controls    what anyone may write: inputs, stops, approvals
    history     what the model sees
"""
