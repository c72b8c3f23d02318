"""Runs: turns of `@resumable` handlers, which start again after a crash and skip what has ended.

A run is made of things that the store has anyway. Its call is a scheduled call, its id a receipt,
and its steps and its feed two logs.

- `records`, `errors`: what is stored, and an exception as a part of that.
- `journal`: one run's two logs.
- `player`: one pass through the handler, with its steps and waits.
- `replay_order`, `timeline`: the order in which that pass gives outcomes, and its spans.
- `turn`: the call of the handler, and the commit or the compensations after it.
- `run`, `states`, `followers`: one open run from its arrival to its end, and the calls that wait.
- `desk`: one actor's runs, and what becomes of them as the actor starts and stops.
- `questions`: what the holder of a `Run` can ask of that actor.
"""
