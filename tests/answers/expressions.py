"""Random expressions over a generated schema. Each has one right value."""

import datetime

# On, next to and far from the watermarks of schemas.py.
_DAYS = ["2025-09-01", "2025-08-31", "2025-09-02", "2025-05-15", "2025-05-14", "2025-05-16"]
_DAYS += ["2025-02-10", "2025-03-01", "2025-07-07", "2025-11-20", "2024-06-01", "2026-03-01"]
_CLOCKS = ["00:00:00", "00:00:01", "02:30:00", "12:30:00", "12:29:59", "23:59:59"]
_COMPARISONS = ["<", "<=", ">", ">=", "=", "!="]
_ORDERED = ("int", "wide", "decimal", "float", "string", "enum", "date", "time", "other")
_NUMERIC = ("int", "decimal", "float")
_LETTERS = ["'a'", "'ab'"]


class Expressions:
    def __init__(self, pick, schema, params):
        self.pick, self.schema, self.params = pick, schema, params
        self.prefixes = [""]

    def one(self, *choices):
        chosen = self.pick.choice(choices)
        return chosen() if callable(chosen) else chosen

    def chance(self, probability):
        return self.pick.random() < probability

    def named(self, name):
        return self.pick.choice(self.prefixes) + (f"`{name}`" if self.chance(0.1) else name)

    def column(self, *kinds):
        name, subcolumn = self.pick.choice(self.fitting(kinds or _ORDERED) or [("id", "")])
        return self.named(name) + subcolumn

    def fitting(self, kinds):
        return [
            (c.name, subcolumn)
            for c in self.schema.columns
            for subcolumn, kind in (("", c.kind), *c.subcolumns)
            if kind in kinds
        ]

    def has(self, kind):
        return bool(self.fitting([kind]))

    def parameter(self, value, kind):
        name = f"p{len(self.params)}"
        self.params[f"param_{name}"] = value
        return f"{{{name}:{kind}}}"

    def date(self):
        day = self.pick.choice(_DAYS)
        days_ago = (datetime.date.today() - datetime.date.fromisoformat(day)).days
        return self.one(
            f"'{day}'",
            f"toDate('{day}')",
            f"DATE '{day}'",
            f"'{day}'::Date",
            f"CAST('{day}' AS Date32)",
            f"toDate('{day}') - INTERVAL 1 DAY",
            f"addMonths(toDate('{day}'), 1)",
            f"today() - {days_ago}",
            lambda: self.parameter(day, "Date"),
            lambda: self.time(typed=True),
        )

    def time(self, typed=False):
        text = f"{self.pick.choice(_DAYS)} {self.pick.choice(_CLOCKS)}"
        epoch = int(datetime.datetime.fromisoformat(f"{text}-02:30").timestamp())
        return self.one(
            f"toDateTime({epoch})",
            f"toDateTime('{text}')",
            f"toDateTime('{text}', 'UTC')",
            f"fromUnixTimestamp64Milli({epoch * 1000 + self.one(0, 250, 251)})",
            f"parseDateTimeBestEffort('{text}+02:00')",
            f"toDateTime64('{text}.25', 3)",
            f"toDate('{text[:10]}')",
            lambda: self.parameter(text, "DateTime"),
            *[f"'{text}'"] * (0 if typed else 3),
        )

    def bound(self):
        """A condition that may prune."""
        day, time = self.named("day"), self.named(self.one("ts", "ts", "ms"))
        either = self.one(day, time)
        op, no = self.pick.choice(_COMPARISONS), self.one("", "", "NOT ")
        ids = [0, 499, 500, 501, 999, 1000, 1001, 1400, -1, 500.5]
        codes = ["'DE'", "'FR'", "'JP'", "'JQ'", "'US'", "''"]
        some = self.pick.sample
        return self.one(
            lambda: f"{day} {op} {self.date()}",
            lambda: f"{self.date()} {op} {day}",
            lambda: f"{time} {op} {self.time()}",
            lambda: f"{day} {no}BETWEEN {self.date()} AND {self.date()}",
            lambda: f"{time} >= {self.time()} AND {time} < {self.time()}",
            f"{day} {no}IN ({', '.join(map(repr, some(_DAYS, 2)))})",
            lambda: f"{day} IN {self.parameter(str(some(_DAYS, 2)), 'Array(Date)')}",
            f"toYYYYMM({self.one(day, time)}) {op} {self.one(202505, 202508, 202509)}",
            f"toYear({self.one(day, time)}) {op} {self.one(2024, 2025, 2026)}",
            lambda: (
                f"{self.one('toStartOfMonth', 'toMonday', 'toDate')}({time}) {op} {self.date()}"
            ),
            lambda: f"{self.one('toStartOfDay', 'toDateTime')}({either}) {op} {self.time()}",
            lambda: f"date_trunc('quarter', {day}) {op} {self.date()}",
            f"({day}, {self.named('id')}) {op} (toDate('{self.pick.choice(_DAYS)}'), 700)",
            f"{self.named('id')} {op} {self.pick.choice(ids)}",
            f"{self.named('id')} {no}IN ({', '.join(map(str, some(ids[:8], 3)))})",
            f"{self.named('tenant')} {op} {self.pick.randrange(9)}",
            f"{self.named('tenant')} {no}IN ({self.one(1, 2, 'NULL')}, {self.one(5, 6)})",
            f"{self.named('tenant')} IS {no}NULL",
            f"{self.named('code')} {op} {self.pick.choice(codes)}",
            f"{self.named('code')} {no}IN ({', '.join(some(codes, 2))})",
        )

    def test(self):
        """A condition that prunes nothing."""
        op = self.pick.choice(_COMPARISONS)
        return self.one(
            f"{self.column(*_NUMERIC)} {op} {self.one(0, 1, 3, 9223372036854775808)}",
            f"{self.column('string', 'enum')} {op} {self.pick.choice(_LETTERS)}",
            f"{self.column()} IS NOT NULL",
            f"{self.column('string')} LIKE '%a%'",
            f"{self.named('id')} % {self.one(2, 3, 7)} = 0",
            f"cityHash64({self.column()}) % 3 = 1",
            self.one("1", "1 = 1", "1 = 1", "0"),
        )

    def condition(self, depth=2, subqueries=True):
        if depth and self.chance(0.45):
            left, right = (self.condition(depth - 1, subqueries) for _ in range(2))
            return self.one(*[f"{left} AND {right}"] * 2, f"({left} OR {right})", f"NOT ({left})")
        if subqueries and self.chance(0.08):
            table, inner = (
                f"db.{self.schema.name}",
                Expressions(self.pick, self.schema, self.params),
            )
            return self.one(
                f"{self.named('code')} IN (SELECT code FROM db.regions WHERE region = 'Europe')",
                f"{self.named('id')} NOT IN (SELECT id + 1 FROM {table} WHERE {inner.bound()})",
                f"{self.named('day')} > (SELECT max(day) - 30 FROM {table} WHERE {inner.bound()})",
            )
        return self.one(self.bound, self.bound, self.test)

    def number(self):
        return self.one(
            *[lambda: self.column(*_NUMERIC)] * 4,
            f"{self.named('id')} % 10 + 1",
            f"length({self.column('string')})",
            lambda: f"CASE WHEN {self.test()} THEN 1 ELSE {self.one(0, 'NULL')} END",
        )

    def of_a_time(self):
        return f"{self.one('toHour', 'toString', 'toDate')}({self.column('time')})"

    def key(self):
        return self.one(
            *[self.column] * 4,
            self.named("tenant"),
            self.named("code"),
            f"toStartOfMonth({self.column('date', 'time')})",
            self.of_a_time,
            f"toStartOfDay({self.column('time')})",
            f"toString({self.column()})",
            f"{self.named('id')} % 4",
            f"{self.column('string')} || '!'",
            self.test,
            lambda: f"arrayJoin({self.column('array')})" if self.has("array") else "'k'",
            lambda: f"{self.column('map')}['a']" if self.has("map") else self.column(),
            lambda: f"{self.column('array')}.size0" if self.has("array") else self.column(),
        )

    def aggregate(self):
        value, number, unique = self.column(), self.number(), self.named("id")
        return self.one(
            self.one("count()", "COUNT(*)", f"count({value})", f"countIf({self.test()})"),
            f"{self.one('sum', 'SUM', 'avg', 'sumOrNull', 'sumDistinct')}({self.small()})",
            f"{self.one('sum', 'min', 'max')}({number})",
            f"{self.one('min', 'max', 'Max', 'minOrNull', 'maxOrDefault')}({value})",
            lambda: f"{self.one('sum', 'min', 'avg', 'uniq')}If({self.small()}, {self.bound()})",
            lambda: f"{self.one('count', 'max', 'uniq')}({value}) FILTER (WHERE {self.test()})",
            f"{self.one('uniq', 'uniqExact', 'uniqCombined', 'uniqHLL12', 'uniqUpTo(3)')}({value})",
            f"count(DISTINCT {value}{self.one('', f', {number}')})",
            f"{self.one('argMin', 'argMax')}({value}, ({unique}, {self.named('ts')}))",
            f"{self.one('quantileExact(0.9)', 'quantilesExact(.1, .5)', 'medianExact')}({number})",
            f"arraySort(groupUniqArray({value}))",
            f"groupArraySorted(3)({value})",
            f"groupBitXor(cityHash64({value}))",
            f"round(varPop({unique} % 8), 5)",
            f"sum({self.small()}) / count()",
            f"toString({self.one('max', 'min')}({self.one(value, self.column('time'))}))",
            f"finalizeAggregation({self.one('uniqExactState', 'maxState')}({value}))",
            f"toTypeName({self.one('uniqState', 'any', 'groupArray', 'topK(2)')}({value}))",
            f"sumMap([{self.named('code')}], [{unique}])",
            lambda: f"uniqExactArray({self.column('array')})" if self.has("array") else "count()",
        )

    def small(self):
        """A number whose sums are exact in any order."""
        return self.one(self.named("id"), self.named("tenant"), self.column("decimal", "float"))
