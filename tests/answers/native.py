"""Compare the proxy with the oracle on a generated query, over the native protocol."""

from clickhouse_driver import errors

from hybridproxy.embedded.node import Reply
from tests.answers.compare import difference
from tests.support.native import driver


def ask(endpoint, query, compressed):
    """The answer as lines of text. None if the driver cannot decode one of its types."""
    login = {name: value for name, value in query.params.items() if name in ("user", "password")}
    settings = {name: value for name, value in query.params.items() if name not in login}
    with driver(endpoint, compression=compressed, **login) as client:
        try:
            rows, columns = client.execute(query.sql, settings=settings, with_column_types=True)
        except errors.ServerException as error:
            return Reply(500, {"x-clickhouse-exception-code": error.code}, error.message.encode())
        except (errors.Error, ValueError, OverflowError, MemoryError):  # it misreads nested tuples
            return None
    names, types = zip(*columns, strict=True)
    return Reply(200, {}, "\n".join(map(ascii, [names, types, *rows])).encode())


def compare_native(oracle, hybrid, query, tally, compressed):
    """Gives the first fault. It asks twice, since the second answer may come from the cache."""
    expected = ask(oracle, query, compressed)
    if not expected or expected.status != 200:
        return None
    if "extremes" in f"{query.sql}{query.params}" and "Tuple(" in expected.text.split("\n")[1]:
        return None  # on the oracle too, it depends on how the rows fall into blocks
    tally["native"] += 1
    for _ in range(2):
        actual = ask(hybrid, query, compressed)
        fault = difference(expected, actual, query.ordered) if actual else "it cannot be decoded"
        if fault:
            return f"{fault}\n  native, compressed {compressed}, {query.params}\n  {query.sql}"
    return None
