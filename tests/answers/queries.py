"""A seeded generator of queries whose answer is fully determined."""

import random
from dataclasses import dataclass

from tests.answers.expressions import Expressions

_SETTINGS = [
    ("session_timezone", "Asia/Tokyo"),
    ("session_timezone", "UTC"),
    ("join_use_nulls", "1"),
    ("group_by_use_nulls", "1"),
    ("aggregate_functions_null_for_empty", "1"),
    ("transform_null_in", "1"),
    ("prefer_column_name_to_alias", "1"),
    ("count_distinct_implementation", "uniqCombined"),
    ("empty_result_for_aggregation_by_empty_set", "1"),
    ("totals_mode", "before_having"),
    ("extremes", "1"),
    ("max_block_size", "100"),
]


@dataclass(frozen=True)
class Generated:
    sql: str
    params: dict
    ordered: bool


def generate(schema, seed):
    return _Generator(random.Random(f"{schema.name}/{seed}"), schema, {}).statement()


class _Generator(Expressions):
    def statement(self):
        self.withs = []
        sql, ordered = self.one(
            *[self.grouped] * 9, *[self.top] * 4, *[self.distinct, self.nested] * 2, self.rows
        )
        if self.withs:
            sql = f"WITH {', '.join(self.withs)} {sql}"
        if self.chance(0.3):
            name, value = self.pick.choice(_SETTINGS)
            if self.chance(0.5) or "UNION" in sql:
                self.params[name] = value
            else:
                sql += f" SETTINGS {name} = '{value}'"
        if self.chance(0.1) and "SETTINGS" not in sql and len(self.params) == 0:
            self.params |= {"user": "bi", "password": "bi"}
        return Generated(sql, self.params, ordered)

    def source(self):
        """FROM, with its joins and filters. It sets how columns may be spelled."""
        name = self.schema.name
        table, self.prefixes, self.joined = f"db.{name}", [""], False
        shape = self.one(*["plain"] * 5, "alias", "wrapped", "cte", "join", "join")
        if shape == "plain":
            self.prefixes = [*[""] * 6, f"{name}.", f"db.{name}."]
            prewhere = f" PREWHERE {self.condition(1, False)}" if self.chance(0.1) else ""
            return f"FROM {table}{prewhere}{self.where()}"
        if shape in ("wrapped", "cte") or (shape == "join" and self.chance(0.3)):
            listed = ", ".join(
                self.one(c.name, f"{c.name} AS {c.name}") for c in self.schema.columns
            )
            shifted = listed.replace("day AS day", "day + 20 AS day")
            table = f"(SELECT {self.one('*', '*', listed, shifted)} FROM {table}{self.where(0.4)})"
        if shape == "cte":
            self.withs.append(f"w{len(self.withs)} AS {table}")
            table = f"w{len(self.withs) - 1}"
        self.prefixes = ["", "e."]
        if shape != "join":
            return f"FROM {table} {self.one('AS e', 'e')}{self.where()}"
        self.prefixes, self.joined = ["e."], True
        kind = self.one("LEFT", "LEFT", "INNER", "", "RIGHT", "FULL", "LEFT ANY", "LEFT ANTI")
        on = f"ON e.code = r.code{f' AND {self.bound()}' if self.chance(0.2) else ''}"
        lookup = self.one(
            "db.regions", "db.regions", "(SELECT * FROM db.regions WHERE code != 'US')"
        )
        if self.chance(0.2) and "AN" not in kind:
            return f"FROM {lookup} AS r {kind} JOIN {table} AS e {on}{self.where()}"
        on = self.one(on, on, "USING (code)")
        return f"FROM {table} AS e {kind} JOIN {lookup} AS r {on}{self.where()}"

    def where(self, probability=0.75):
        return f" WHERE {self.condition()}" if self.chance(probability) else ""

    def aliased(self, expressions, shadows=()):
        """Items, and how a later clause may refer to each."""
        items, references = [], []
        for position, expression in enumerate(expressions, 1):
            alias = self.one(None, f"a{len(self.withs)}_{position}_{self.pick.randrange(99)}")
            if shadows and self.chance(0.08):
                alias, shadows = shadows[0], shadows[1:]
            items.append(f"{expression} AS {alias}" if alias else expression)
            references.append(self.one(alias or expression, alias or expression, str(position)))
        return items, references

    def limit(self):
        return self.one("", " LIMIT 5", " LIMIT 3 OFFSET 2", " LIMIT 4, 40", " LIMIT 1")

    def grouped(self):
        source = self.source()
        keys = [self.key() for _ in range(self.one(0, 1, 1, 1, 2, 2))]
        if self.joined and self.chance(0.7):
            keys.append(self.one("r.region", "region"))
        if self.chance(0.2):  # so no group has rows in two segments
            keys += [self.named(name) for name in self.schema.split_by]
        keys = list(dict.fromkeys(keys))
        if self.chance(0.05):
            keys.insert(0, f"{self.named('day')} + 10 AS day")
        measures = [self.aggregate() for _ in range(self.one(1, 2, 3))]
        plain = [key.removesuffix(" AS day") for key in keys]
        items, references = self.aliased([*plain, *measures], shadows=["c0", "ms"])
        if plain != keys:
            items[0], references[0] = keys[0], "day"
        listed, clause = ", ".join(references[: len(keys)]), ""
        if keys:
            forms = [f"ROLLUP({listed})", f"{listed} WITH CUBE", f"{listed} WITH TOTALS", "ALL"]
            sets = f"GROUPING SETS (({plain[0]}), ({', '.join(plain)}), ())"
            clause = f" GROUP BY {self.one(*[listed] * 9, *forms, sets)}"
        if self.chance(0.2):
            clause += f" HAVING count() > {self.one(0, 3, 50)}"
        if self.chance(0.08):
            items.append(self.one("sum(count()) OVER ()", "rank() OVER (ORDER BY count() DESC)"))
        sql = f"SELECT {', '.join(items)} {source}{clause}"
        if self.chance(0.5):
            return sql, False
        order = ", ".join(f"{each}{self.one('', ' DESC', ' NULLS FIRST')}" for each in references)
        if self.chance(0.4):
            first = self.one(
                "count()", f"uniqExact({self.column()})", f"max({self.named('id')}) % 7"
            )
            order = f"{first}{self.one('', ' DESC')}, {order}"
        by = f" LIMIT 2 BY {references[0]}" if self.chance(0.1) else ""
        return f"{sql} ORDER BY {order}, count(){by}{self.limit()}", True

    def top(self):
        source = self.source()
        values = [self.one(self.column, self.number, self.of_a_time) for _ in range(self.one(1, 3))]
        items, _ = self.aliased(values, shadows=["c1"])
        first = self.one(f"{self.named('ts')} DESC", f"{self.named('day')} DESC", self.column)
        order = f"{first}, {self.named('id')}{self.one('', ' DESC')}{', r.code' * self.joined}"
        by = f" LIMIT {self.one('2', '1, 2')} BY {self.named('code')}" if self.chance(0.15) else ""
        listed = self.one(*[", ".join(items)] * 4, "*")
        return f"SELECT {listed} {source} ORDER BY {order}{by}{self.limit() or ' LIMIT 600'}", True

    def distinct(self):
        source = self.source()
        items, references = self.aliased([self.key() for _ in range(self.one(1, 2))])
        sql = f"SELECT DISTINCT {', '.join(items)} {source}"
        if self.chance(0.5):
            return sql, False
        return f"{sql} ORDER BY {self.one(', '.join(references), 'ALL')}{self.limit()}", True

    def rows(self):
        source = self.source()
        window = f"count() OVER (PARTITION BY {self.named('code')})"
        listed = self.one("*", f"{self.column()}, {self.key()}", f"{self.named('id')}, {window}")
        return f"SELECT {listed} {source}", False

    def nested(self):
        def counts():
            source = self.source()
            day = self.named("day")
            return (
                f"SELECT {day} AS d, {self.aggregate()} AS m, count() AS n {source} GROUP BY {day}"
            )

        def counted():
            source = self.source()
            return f"SELECT count() AS n, max({self.named('id')}) {source}"

        sql = self.one(
            lambda: f"SELECT n, count(), uniqExact(m) FROM ({counts()}) GROUP BY n",
            lambda: f"SELECT * FROM ({counts()}) WHERE d {self.one('<', '>=')} {self.date()}",
            lambda: f"SELECT * FROM ({counts()} ORDER BY d LIMIT 150) WHERE d >= {self.date()}",
            lambda: f"SELECT * FROM ({counted()} UNION ALL {counted()})",
            lambda: f"SELECT ({counted()}), ({counted()}) AS second",
            lambda: (
                f"SELECT a.d, a.m, b.n FROM ({counts()}) a JOIN ({counts()}) b ON a.d = b.d + 1"
            ),
        )
        return sql, False
