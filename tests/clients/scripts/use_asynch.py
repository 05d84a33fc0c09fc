"""Prints what asynch gets from the port that is given."""

import asyncio
import sys

from asynch import Connection
from asynch.errors import ServerException


async def main(port):
    async with (
        Connection(host="127.0.0.1", port=port, database="db") as link,
        link.cursor() as cursor,
    ):
        await cursor.execute("CREATE TABLE asynch (n UInt64, s String) ORDER BY n")
        await cursor.execute("INSERT INTO asynch VALUES", [(n, str(n)) for n in range(5000)])
        for query in (
            "SELECT count(), max(s) FROM asynch",
            "SELECT count() FROM events",
            *["SELECT country, count(), max(user_id) FROM events GROUP BY 1 ORDER BY 1"] * 2,
            "SELECT event_time, url FROM events ORDER BY ALL",
        ):
            await cursor.execute(query)
            print(await cursor.fetchall())
        try:
            await cursor.execute("SELECT nothing FROM events")
        except ServerException as error:
            print(error.code)


asyncio.run(main(int(sys.argv[1])))
