"""Decides what ClickHouse runs for a query, and sees it through. It knows no protocol.

A front end gives `attempts.AttemptLoop` a `session.Session`. The loop gets a `Route` from the
`Router`, has the session send each attempt, and lets `retry.decide` name what follows a failure.
"""
