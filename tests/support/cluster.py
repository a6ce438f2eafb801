"""A real Dask cluster on loopback, whose workers have homes of their own and can't see the coordinator's files."""

import json
import subprocess
import sys

from tests.support.project import eventually
from tests.support.tools import PATH, require

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster:
    def __init__(self, folder, unseen, **env):
        """`unseen` is the folder that workers don't share. `env` is for every process."""
        self.folder, self.workers = folder, {}
        self._unseen, self._env = unseen, {"PATH": PATH, "LANG": "C.UTF-8", **env}
        protocol = "tls" if any("TLS" in name for name in env) else "tcp"
        file = folder / "scheduler.json"
        options = ["--port", "0", "--protocol", protocol, "--scheduler-file", file]
        self.scheduler = self._start("scheduler", [], ["scheduler", *options], {})
        eventually(lambda: file.exists() and file.read_text().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in (*self.workers.values(), self.scheduler):
            process.kill()
            process.wait()

    def add(self, *names, slots=2, **env):
        """Each worker has its name in $PLACE."""
        for name in names:
            apart = [require("bwrap"), "--die-with-parent", "--dev-bind", "/", "/", "--tmpfs", self._unseen]
            apart += ["--bind", self.folder, self.folder]
            command = ["worker", self.address, "--no-nanny", "--nthreads", str(slots)]
            self.workers[name] = self._start(name, apart, command, {"PLACE": name, **env})
        eventually(lambda: all("Registered to" in self.log(name) for name in names))

    def log(self, name):
        return (self.folder / name / "log").read_text()

    def leftovers(self, name):
        return list((self.folder / name).glob("data/cluster/*"))

    def _start(self, name, wrapper, command, env):
        home = self.folder / name
        home.mkdir()
        env = self._env | {"HOME": str(home), "TMPDIR": str(home), "AGENTTEAM_HOME": str(home / "data")} | env
        with (home / "log").open("w") as log:
            argv = [*wrapper, sys.executable, "-m", "dask", *command, *LOOPBACK]
            return subprocess.Popen(argv, env=env, cwd=home, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def certificates(folder):
    """Dask's variables for TLS, with one new certificate that is its own authority."""
    both = folder / "cluster.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /CN=agentteam"
    subprocess.run(
        [require("openssl"), *request.split(), "-keyout", both, "-out", both], check=True, capture_output=True
    )
    keys = ("CA_FILE", "SCHEDULER__CERT", "WORKER__CERT", "CLIENT__CERT")
    return {f"DASK_DISTRIBUTED__COMM__TLS__{key}": str(both) for key in keys}


def running(*argv):
    """How many processes have exactly these arguments."""
    table = subprocess.check_output([require("ps"), "-A", "-ww", "-o", "args="], text=True, errors="replace")
    return [line.strip() for line in table.splitlines()].count(" ".join(argv))
