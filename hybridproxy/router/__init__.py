"""Decides what ClickHouse runs for a query. It knows no protocol.

A front end, for HTTP or for the native protocol, fills in a `QueryRequest` and gets a `Route`. It
sends the first attempt, and shows the client nothing until `Router.confirm` agrees. After any
failure, `proxy.retry.decide` names the next step. `proxy.relay` does all this for HTTP.
"""
