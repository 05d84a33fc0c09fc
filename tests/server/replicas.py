"""A small hybrid table, db.numbers, that holds 0 to 999."""

SUM, RIGHT_SUM = "SELECT sum(n) FROM db.numbers", "499500\n"


def fill(node):
    node.sql("CREATE DATABASE db")
    node.sql(f"CREATE TABLE db.me ORDER BY () AS SELECT '{node.folder.name}' AS name")
    node.sql("CREATE TABLE db.written (n UInt64) ORDER BY n")
    for age in ("new", "old"):
        node.sql(f"CREATE TABLE db.numbers_{age} ORDER BY n AS SELECT number n FROM numbers(1000)")


def config(first, *others, **keys):
    segments = [
        {"name": "new", "source": "db.numbers_new", "where": "n >= 500"},
        {"name": "old", "source": "db.numbers_old", "where": "n < 500"},
    ]
    return {
        "upstream": {"url": first.url, "replicas": [node.url for node in others]},
        "tables": {"db.numbers": {"segments": segments}},
        **keys,
    }


def who(endpoint, **params):
    return endpoint.sql("SELECT * FROM db.me", **params).strip()
