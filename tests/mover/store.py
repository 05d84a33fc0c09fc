"""A real S3 server and Iceberg REST catalog: SeaweedFS, with every port on loopback."""

import json
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from pyarrow.fs import S3FileSystem

from hybridproxy.embedded.node import Endpoint, free_port, wait_until
from tests.support.programs import program

KEY, SECRET, REGION = "mover", "s3cret-of-the-store", "us-east-1"
_PORTS = [
    *(
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ),
    "s3.port.iceberg",
]


@dataclass
class Store:
    folder: Path
    ports: dict = field(default_factory=lambda: {name: free_port() for name in _PORTS})
    process: subprocess.Popen | None = None

    @property
    def properties(self):
        return {
            "s3.endpoint": f"http://127.0.0.1:{self.ports['s3.port']}",
            "s3.region": REGION,
            "s3.access-key-id": KEY,
            "s3.secret-access-key": SECRET,
        }

    @property
    def catalog_url(self):
        return f"http://127.0.0.1:{self.ports['s3.port.iceberg']}"

    def files(self):
        return S3FileSystem(
            access_key=KEY,
            secret_key=SECRET,
            region=REGION,
            endpoint_override=self.properties["s3.endpoint"],
            allow_bucket_creation=True,
        )

    def start(self):
        self.folder.mkdir(exist_ok=True)
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": KEY, "credentials": credentials, "actions": ["Admin", "Read", "Write"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        # `server`, because `mini` adds an admin service that listens on every interface.
        command = [program("weed", conda="seaweedfs"), "server", "-s3", "-s3.config=s3.json"]
        command += ["-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += ["-volume.max=100", "-master.volumeSizeLimitMB=64", "-master.raftHashicorp"]
        command += [f"-{name}={port}" for name, port in self.ports.items()]
        with (self.folder / "weed.log").open("ab") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        wait_until(lambda: Endpoint(self.ports["s3.port"]).answers("/healthz"), "SeaweedFS")

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def shell(self, line):
        master = f"127.0.0.1:{self.ports['master.port']}.{self.ports['master.port.grpc']}"
        command = [program("weed", conda="seaweedfs"), "shell", f"-master={master}"]
        subprocess.run(command, input=line, text=True, check=True, timeout=60)
