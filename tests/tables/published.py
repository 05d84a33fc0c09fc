"""What is published for a `Tiering`, as a command would find it."""

import asyncio

from hybridproxy.config.load import load
from hybridproxy.tables.deployment import Deployment
from hybridproxy.tables.publish.publisher import Publisher


def with_publisher(table, work):
    """The outcome of `work(publisher, name)`."""

    async def run():
        config = load(table.path)
        async with Deployment(config) as deployment:
            return await work(Publisher(deployment), config.find_table(table.name))

    return asyncio.run(run())


def published(table):
    return with_publisher(table, lambda publisher, name: publisher.deployment.read(name))


def objects(table):
    """The names of all that lies beside the hybrid view."""
    stem = table.name.partition(".")[2]
    select = f"SELECT name FROM system.tables WHERE startsWith(name, '{stem}__')"
    return set(table.sql(select).split())


def is_collected(table):
    """Collect once, and tell whether only the definition's own objects are left."""
    with_publisher(table, lambda publisher, name: publisher.collect(name))
    return objects(table) <= {each.name for each in published(table).objects()}
