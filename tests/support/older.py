"""Older releases of ClickHouse. Their embedded builds cannot listen, so aiohttp does that for them.

The engine is real. The HTTP has one account, and no external tables or compression.
"""

import asyncio
import contextlib
import os
import re
import subprocess
import sys

from aiohttp import web

from hybridproxy.embedded.node import EmbeddedNode
from hybridproxy.sql.quote import identifier, literal
from tests.support.programs import CACHE, ROOT, daemon

PACKAGES = {"25.8": "chdb==4.0.2", "26.3": "chdb-core==26.3.0"}
_CONFIG = """<clickhouse>
  <users_config>config.xml</users_config>
  <profiles><default/></profiles>
  <users><default><password/><access_management>1</access_management></default></users>
</clickhouse>"""
_OF_HTTP = re.compile(
    r"query(_id)?|database|default_format|readonly|(close_)?session(_id|_timeout|_check)?"
    r"|buffer_size|wait_end_of_query"
)


@contextlib.contextmanager
def older(version, folder, timezone="UTC"):
    engine = CACHE / "engines" / version
    if not engine.exists():
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", engine]
        subprocess.run([*pip, PACKAGES[version]], check=True)
    folder.mkdir()
    node = EmbeddedNode(folder=folder)
    (folder / "config.xml").write_text(_CONFIG)
    env = {**os.environ, "PYTHONPATH": f"{engine}:{ROOT}", "TZ": timezone}
    command = [sys.executable, "-m", __name__, str(node.port)]
    with daemon(command, node.log, node.answers, cwd=folder, env=env):
        assert node.sql("SELECT version()").startswith(version)
        yield node


def _serve(port):
    from chdb import _chdb

    locks, sessions = set(), {}

    @contextlib.contextmanager
    def connected(params):
        """A session is a connection that is kept, with its temporary tables."""
        name = params.get("session_id")
        if params.get("session_check") == "1" and name not in sessions:
            raise RuntimeError("Code: 372. There is no such session.")
        connection = sessions.pop(name, None) or _chdb.connect("data")
        try:
            yield connection
        finally:
            if name and params.get("close_session") != "1":
                sessions[name] = connection
            else:
                connection.close()

    def run(statement, params):
        settings = {"implicit_select": "0", **params}
        settings = {k: literal(v) for k, v in settings.items() if not _OF_HTTP.fullmatch(k)}
        *_, form = [params.get("default_format", "TSV"), *re.findall(r"FORMAT (\w+)$", statement)]
        with connected(params) as connection:
            connection.query(f"SET {', '.join(f'{k} = {v}' for k, v in settings.items())}", "TSV")
            connection.query(f"USE {identifier(params.get('database', 'default'))}", "TSV")
            try:
                return connection.query(statement, form).bytes()
            finally:  # a request's settings do not stay in its session
                names = [name for name in settings if not name.startswith("param_")]
                connection.query(f"SET {', '.join(f'{name} = DEFAULT' for name in names)}", "TSV")

    async def lock(request, name):
        """Stands for the endless query that hybridproxy holds as a lock."""
        if name in locks:
            raise RuntimeError("Code: 216. It is running already.")
        locks.add(name)
        try:
            await (response := web.StreamResponse()).prepare(request)
            while True:
                await response.write(b"0\n")
                await asyncio.sleep(0.025)
        finally:
            locks.remove(name)

    async def handle(request):
        if request.path == "/ping":
            return web.Response(text="Ok.\n")
        statement = f"{request.query.get('query', '')}\n{await request.text()}".strip()
        try:
            if statement.startswith("SELECT sleepEachRow"):
                return await lock(request, request.query["query_id"])
            return web.Response(body=await asyncio.to_thread(run, statement, dict(request.query)))
        except RuntimeError as error:
            code = {"X-ClickHouse-Exception-Code": re.search(r"Code: (\d+)", str(error))[1]}
            return web.Response(status=500, text=str(error), headers=code)

    app = web.Application(client_max_size=2**26)
    app.router.add_route("*", "/{path:.*}", handle)
    with contextlib.closing(_chdb.connect("data")):  # the engine stops with its last connection
        web.run_app(app, host="127.0.0.1", port=port, handler_cancellation=True, shutdown_timeout=1)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
