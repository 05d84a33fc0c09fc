"""Drives Superset's own API, as its pages do. Prints a JSON line for each port that is given."""

import json
import sys

from flask_migrate import upgrade
from superset.app import create_app

app = create_app()
with app.app_context():
    from superset import security_manager
    from superset.extensions import appbuilder

    upgrade()
    appbuilder.add_permissions(update_perms=True)
    security_manager.sync_role_definitions()
    role = security_manager.find_role("Admin")
    security_manager.add_user("admin", "a", "a", "admin@example.com", role, "admin")
    security_manager.session.commit()

browser = app.test_client()
browser.post("/login/", data={"username": "admin", "password": "admin"})


def api(path, body=None):
    reply = browser.open(f"/api/v1/{path}", method="POST" if body else "GET", json=body)
    assert reply.status_code < 300, (path, reply.text)
    return reply.json


def use(port):
    uri = f"clickhousedb://default:@127.0.0.1:{port}/db"
    database = api("database/", {"database_name": f"at {port}", "sqlalchemy_uri": uri})["id"]
    assert "db" in api(f"database/{database}/schemas/")["result"]
    tables = api(f"database/{database}/tables/?q=(schema_name:db)")["result"]
    assert "events" in [table["value"] for table in tables]
    described = api(f"database/{database}/table_metadata/?name=events&schema=db")

    sql = "SELECT device, count() AS n, sum(revenue) AS r FROM events GROUP BY device ORDER BY n"
    lab = api("sqllab/execute/", {"database_id": database, "schema": "db", "sql": sql})

    dataset = api("dataset/", {"database": database, "schema": "db", "table_name": "events"})["id"]
    month = {"columnType": "BASE_AXIS", "expressionType": "SQL", "timeGrain": "P1M"}
    series = {
        "columns": [month | {"sqlExpression": "event_time", "label": "month"}, "country"],
        "metrics": ["count"],
        "filters": [
            {"col": "event_time", "op": "TEMPORAL_RANGE", "val": "2025-05-01 : 2025-09-01"}
        ],
        "row_limit": 1000,
    }
    chart = api("chart/data", {"datasource": {"id": dataset, "type": "table"}, "queries": [series]})
    browser.delete(f"/api/v1/dataset/{dataset}")  # under SQLite, table names must be unique
    return {
        "columns": [[column["name"], column["longType"]] for column in described["columns"]],
        "lab": [lab["columns"], lab["data"]],
        "chart": sorted(chart["result"][0]["data"], key=str),
    }


for port in sys.argv[1:]:
    print(json.dumps(use(port)))
