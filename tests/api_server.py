"""A real Kubernetes API server on loopback. No operator runs, and a stand-in kubelet serves the logs."""

import json
import secrets
import ssl
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support import eventually, free_port


class ApiServer:
    def __init__(self, folder, port):
        self._folder, self._port, self.log = folder, port, []
        self.admin_token = secrets.token_hex(16)
        self._admin = self.kubeconfig("admin", self.admin_token)

    def kubeconfig(self, name, token):
        server = {
            "server": f"https://127.0.0.1:{self._port}",
            "certificate-authority": str(self._folder / "cert.pem"),
        }
        content = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [
                {"name": "test", "context": {"cluster": "test", "user": name, "namespace": "distrec"}}
            ],
            "current-context": "test",
        }
        (file := self._folder / f"{name}.json").write_text(json.dumps(content))
        return file

    def attempt(self, *arguments, given=None):
        command = [
            "kubectl",
            f"--kubeconfig={self._admin}",
            f"--cache-dir={self._folder / 'cache'}",
            *arguments,
        ]
        text = given if isinstance(given, str | None) else json.dumps(given)
        return subprocess.run(command, input=text, capture_output=True, text=True, check=False)

    def kubectl(self, *arguments, given=None):
        done = self.attempt(*arguments, given=given)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def items(self, kind):
        return json.loads(self.kubectl("get", kind, "--output=json"))["items"]

    def set_status(self, kind, name, **status):
        self.kubectl(
            "patch",
            kind,
            name,
            "--subresource=status",
            "--type=merge",
            "--patch",
            json.dumps({"status": status}),
        )


@contextmanager
def api_server(folder):
    server, etcd, peer = (
        ApiServer(folder, port := free_port()),
        *(f"http://127.0.0.1:{free_port()}" for _ in "ab"),
    )
    (folder / "tokens.csv").write_text(f"{server.admin_token},admin,1,system:masters\n")
    certificate = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", *certificate.split(), "-keyout", "key.pem", "-out", "cert.pem"],
        cwd=folder,
        capture_output=True,
        check=True,
    )
    commands = [
        f"etcd --data-dir=etcd --unsafe-no-fsync --listen-client-urls={etcd} --advertise-client-urls={etcd} "
        f"--listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}",
        f"kube-apiserver --etcd-servers={etcd} --secure-port={port} --bind-address=127.0.0.1 "
        "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none "
        "--service-cluster-ip-range=10.0.0.0/24 "
        "--tls-cert-file=cert.pem --tls-private-key-file=key.pem --token-auth-file=tokens.csv "
        "--authorization-mode=RBAC --service-account-issuer=test --service-account-key-file=key.pem "
        "--service-account-signing-key-file=key.pem --kubelet-preferred-address-types=InternalIP",
    ]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "servers.log").open("w"))
        for command in commands:
            process = stack.enter_context(
                subprocess.Popen(command.split(), cwd=folder, stdout=log, stderr=log)
            )
            stack.callback(process.kill)
        eventually(lambda: server.attempt("get", "--raw=/readyz").returncode == 0)
        kubelet_port = stack.enter_context(_kubelet(folder, server.log))
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet_port}},
        }
        server.kubectl(
            "create",
            "--filename=-",
            given={"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node"}, "status": status},
        )
        yield server


@contextmanager
def _kubelet(folder, lines):
    class Logs(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            for number, line in enumerate(lines):
                self.wfile.write(f"2027-01-01T00:00:00.{number:09}Z {line}\n".encode())

        def log_message(self, *arguments):
            pass

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    with ThreadingHTTPServer(("127.0.0.1", 0), Logs) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()
