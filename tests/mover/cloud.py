"""Amazon's S3 and Glue by moto, and a REST catalog, on one port of loopback.

They behave as the real ones are documented to where moto does not: keys lack rights or expire, Glue
limits comments, and the REST catalog deletes old metadata files, as Lakekeeper does.
"""

import contextlib
import io
import json
import logging
import re
import threading

from pyiceberg.catalog.rest import CreateTableRequest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.exceptions import CommitFailedException, NoSuchTableError, TableAlreadyExistsError
from pyiceberg.table import CommitTableRequest

REGION, BUCKET = "us-east-1", "cloud"
_OWN_KEY = "catalog"  # it has every right


class Cloud:
    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app

        self._moto = DomainDispatcherApplication(create_backend_app)
        self.reset()

    def reset(self):
        self.denied = set()  # of "list" and "delete"
        self.vends = False
        self.expires_at = None  # what it says of vended keys
        self.token = 0  # only the latest works
        self.stalls = lambda request: False
        self.released = threading.Event()

    def keys(self, key="mover"):
        keys = {"access-key-id": key, "secret-access-key": "s3cret-of-the-cloud", "region": REGION}
        return {"s3.endpoint": self.url, **{f"s3.{name}": each for name, each in keys.items()}}

    def catalog(self, kind):
        """A catalog's entry in the file."""
        if kind == "rest":
            return {"type": "rest", "uri": self.url, "warehouse": "lake", **self.keys()}
        glue = {name.replace("s3.", "glue."): each for name, each in self.keys().items()}
        return {"type": "glue", "warehouse": f"s3://{BUCKET}/glue", **self.keys(), **glue}

    def __call__(self, environ, start_response):
        from werkzeug import Request

        request = Request(environ)
        body = request.get_data()
        environ |= {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
        if self.stalls(request):
            self.released.wait()
            return _answer(503, "")(environ, start_response)
        if request.path.startswith("/v1/"):
            return self._rest(request)(environ, start_response)
        return (self._refusal(request) or self._moto)(environ, start_response)

    def _refusal(self, request):
        if re.search(r"AWSGlue\.(Create|Update)Table", request.headers.get("X-Amz-Target", "")):
            columns = json.loads(request.data)["TableInput"]["StorageDescriptor"]["Columns"]
            if any(len(column.get("Comment", "")) > 255 for column in columns):
                return _answer(400, json.dumps({"__type": "ValidationException"}))
        if f"Credential={_OWN_KEY}/" in request.headers.get("Authorization", ""):
            return None
        if request.headers.get("X-Amz-Security-Token", str(self.token)) != str(self.token):
            return _answer(400, "<Error><Code>ExpiredToken</Code></Error>")
        lists = request.method == "GET" and request.path.strip("/") == BUCKET
        deletes = request.method == "DELETE" or "delete" in request.args
        if (lists and "list" in self.denied) or (deletes and "delete" in self.denied):
            return _answer(403, "<Error><Code>AccessDenied</Code></Error>")
        return None

    def _rest(self, request):
        try:
            return _answer(200, json.dumps(self._route(request)))
        except (NoSuchTableError, CommitFailedException, TableAlreadyExistsError) as error:
            code = 404 if isinstance(error, NoSuchTableError) else 409
            fault = {"message": str(error), "type": type(error).__name__, "code": code}
            return _answer(code, json.dumps({"error": fault}))

    def _route(self, request):
        match request.method, request.path.split("/")[2:]:
            case "GET", ["config"]:
                return {"defaults": {}, "overrides": {}}
            case _, ["namespaces", *rest] if len(rest) < 2:
                return {"namespace": ["lake"], "properties": {}}
            case "POST", ["namespaces", namespace, "tables"]:
                new = CreateTableRequest.model_validate({"location": None, **request.json})
                layout = {"partition_spec": new.partition_spec, "sort_order": new.write_order}
                table = self.tables.create_table(
                    (namespace, new.name), new.table_schema, properties=new.properties, **layout
                )
            case "POST", ["namespaces", namespace, "tables", name]:
                table = self._commit((namespace, name), request)
            case "GET", ["namespaces", namespace, "tables", name]:
                table = self.tables.load_table((namespace, name))
        config = {**self.keys("vended"), "s3.session-token": str(self.token)} if self.vends else {}
        if self.expires_at:
            config["s3.session-token-expires-at-ms"] = str(self.expires_at)
        metadata = json.loads(table.metadata.model_dump_json())
        return {
            "metadata-location": table.metadata_location,
            "metadata": metadata,
            "config": config,
        }

    def _commit(self, name, request):
        before = self.tables.load_table(name)
        commit = CommitTableRequest.model_validate_json(request.data)
        self.tables.commit_table(before, commit.requirements, commit.updates)
        after = self.tables.load_table(name)
        if after.properties.get("write.metadata.delete-after-commit.enabled") != "false":
            kept = {each.metadata_file for each in after.metadata.metadata_log}
            for each in before.metadata.metadata_log:
                if each.metadata_file not in kept:
                    after.io.delete(each.metadata_file)
        return after


def _answer(status, text):
    from werkzeug import Response

    return Response(text, status)


@contextlib.contextmanager
def serving(folder):
    from pyarrow.fs import S3FileSystem
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    cloud = Cloud()
    server = make_server("127.0.0.1", 0, cloud, threaded=True)
    cloud.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        account = {"access_key": _OWN_KEY, "secret_key": "x", "region": REGION}
        files = S3FileSystem(**account, endpoint_override=cloud.url, allow_bucket_creation=True)
        files.create_dir(BUCKET)
        place = {"uri": f"sqlite:///{folder}/rest.db", "warehouse": f"s3://{BUCKET}/rest"}
        cloud.tables = SqlCatalog("rest", **place, **cloud.keys(_OWN_KEY))
        cloud.tables.create_namespace("lake")
        yield cloud
    finally:
        server.shutdown()
