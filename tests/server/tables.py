"""Small hybrid tables. db.numbers holds 0 to 999."""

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


def empty_table(node, name, definition):
    """Create two segments with a column `n`, and return the file for db.NAME."""
    segments = []
    for age, where in ("new", "n >= 0"), ("old", "n < 0"):
        node.sql(f"CREATE TABLE db.{name}_{age} {definition}")
        segments.append({"name": age, "source": f"db.{name}_{age}", "where": where})
    return {"upstream": {"url": node.url}, "tables": {f"db.{name}": {"segments": segments}}}


def who(endpoint, **params):
    return endpoint.sql("SELECT * FROM db.me", **params).strip()
