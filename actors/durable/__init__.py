"""Durable actors: turns as transactions, `once`, and scheduled calls.

- `state`: a class's state as bytes, and its versions.
- `log`, `entries`: `Log`, and reading or following its entries in the store.
- `committed`: one actor's last commit in memory, and the way to the next.
- `transaction`: what a turn has done since its last commit.
- `transactions`: one actor's turns, from loading to commit or rollback.
- `scheduled`: a scheduled call's payload, and the rules for sending it again.
- `calendars`: the times that a cron expression names in a time zone.
- `listing`: a scheduled call as an app is shown it.
- `delivery`: a scheduled call's arguments and baggage, on their way to the router.
- `window`: the scheduled calls that are on their way, and each destination's share of them.
- `outbox`: the loop that sends a domain's scheduled calls.
- `census`: the counts of those calls, for snapshots and events.
- `ledgers`: where quotas' ledgers are kept.
- `runs`: turns that go on after a crash.
- `storage`: what one domain holds of the store, which is its lease, its outbox and its counts.
"""
