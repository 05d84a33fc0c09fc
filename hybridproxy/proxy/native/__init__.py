"""The front end for ClickHouse's native protocol.

Every byte that a client sends is read as part of a packet before it is passed on, so no query can
reach ClickHouse unrouted. A server's answer is read up to its first rows, and a long one is piped.
"""
