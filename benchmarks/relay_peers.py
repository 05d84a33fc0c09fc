"""One ClickHouse server, reached directly, through nginx and through the proxy."""

import contextlib
import re
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

from benchmarks.peers import scratch
from hybridproxy.embedded.node import EmbeddedNode, Endpoint, free_port, running
from tests.support.programs import daemon, program
from tests.support.proxy import proxy

# Set up to stream both ways over kept-alive connections, as the proxy does.
_NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
  access_log access.log;
  client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
  uwsgi_temp_path tmp; scgi_temp_path tmp;
  client_max_body_size 0; client_body_buffer_size 256k; keepalive_requests 1000000;
  upstream clickhouse {{ server 127.0.0.1:{upstream}; keepalive 32; keepalive_timeout 5s; }}
  server {{
    listen 127.0.0.1:{port};
    location / {{
      proxy_pass http://clickhouse; proxy_http_version 1.1; proxy_set_header Connection "";
      proxy_buffering off; proxy_request_buffering off;
      proxy_buffer_size 256k; proxy_buffers 4 256k; proxy_busy_buffers_size 512k;
    }}
  }}
}}
"""
_STREAM = """
{module} daemon off; master_process off; pid nginx.pid; error_log stderr; user root;
events {{ worker_connections 4096; }}
stream {{
  server {{ listen 127.0.0.1:{port}; proxy_pass 127.0.0.1:{upstream}; proxy_buffer_size 256k; }}
}}
"""


def config(node, watermark=500, **keys):
    segments = [
        {"name": "new", "source": "db.numbers_new", "where": "n >= {split}"},
        {"name": "old", "source": "db.numbers_old", "where": "n < {split}"},
    ]
    table = {"watermarks": {"split": watermark}, "segments": segments}
    return {"upstream": {"url": node.url}, "tables": {"db.numbers": table}, **keys}


@contextlib.contextmanager
def node_and_proxy(**keys):
    """The hybrid table db.numbers holds 0 to 999, and so does each of its segments."""
    with scratch() as folder, running([node := EmbeddedNode(folder=folder / "node")]):
        node.sql("CREATE DATABASE db")
        node.sql("CREATE TABLE db.sink (line String) ENGINE = Null")
        for age in ("new", "old"):
            node.sql(
                f"CREATE TABLE db.numbers_{age} ENGINE = MergeTree ORDER BY n "
                "AS SELECT number AS n FROM numbers(1000)"
            )
        with proxy(config(node, **keys), folder) as hybrid:
            yield node, hybrid


@contextlib.contextmanager
def _running_nginx(text, until):
    with scratch() as folder:
        (folder / "nginx.conf").write_text(text)
        command = [program("nginx"), "-p", f"{folder}/", "-c", "nginx.conf", "-e", "stderr"]
        with daemon(command, folder / "nginx.log", until):
            yield


@contextlib.contextmanager
def nginx(upstream):
    endpoint = Endpoint()
    with _running_nginx(
        _NGINX.format(upstream=upstream.port, port=endpoint.port), endpoint.answers
    ):
        yield endpoint


@contextlib.contextmanager
def nginx_stream(upstream):
    """In front of the native port. Packages that build the module apart keep it under lib."""
    endpoint = SimpleNamespace(tcp_port=free_port())
    prefix = Path(program("nginx")).resolve().parents[1]
    modules = prefix.glob("lib/nginx/modules/ngx_stream_module.so")
    module = "".join(f"load_module {path};" for path in modules)

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", endpoint.tcp_port)) == 0

    text = _STREAM.format(module=module, upstream=upstream.tcp_port, port=endpoint.tcp_port)
    with _running_nginx(text, listens):
        yield endpoint


def wrk(url, connections, seconds):
    """Requests a second, and the number that failed."""
    command = [program("wrk"), "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=60s", url]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    failures = re.findall(r"(?:connect|read|write|timeout|responses:) (\d+)", report)
    return float(re.search(r"Requests/sec:\s+([\d.]+)", report)[1]), sum(map(int, failures))


def megabytes(pid, field):
    """VmRSS is the process's resident memory now, and VmHWM at its highest."""
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
